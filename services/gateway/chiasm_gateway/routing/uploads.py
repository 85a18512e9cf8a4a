"""Makes a request's large media files available to the decoder that is about to get the request."""

import copy
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from chiasm.net.uploads import Files, can_upload, uploaded
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.routing.discovery import Decoder
from chiasm_gateway.routing.ranking import DecoderRequest, unwrap_score

_Request = TypeVar("_Request", bound=DecoderRequest)


@asynccontextmanager
async def with_files(request: _Request, files: Files, decoder: Decoder) -> AsyncIterator[_Request]:
    """Uploads the files that the request names by digest, and yields the request to send while they are held.

    A decoder of a release that has no `Upload` call gets a copy of the request with the files inlined.
    """
    inner = unwrap_score(request)
    if not files or isinstance(inner, wire.DetokenizeRequest):
        yield request
    elif decoder.report and can_upload(decoder.report.missing_features):
        async with AsyncExitStack() as uploads:
            for data in files.values():
                await uploads.enter_async_context(uploaded(decoder.stub, data, inner.cache_salt))
            yield request
    else:
        yield _inline_files(copy.deepcopy(request), files)


def _inline_files(request: Any, files: Files) -> Any:
    chat = request.request.chat if isinstance(request, wire.ScoreRequest) else request.chat
    for message in chat.messages:
        for part in message.content:
            if part.media.digest in files:
                part.media.data = files[part.media.digest]
    return request
