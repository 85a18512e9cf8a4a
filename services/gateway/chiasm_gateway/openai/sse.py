"""Streams a response as OpenAI frames its server-sent events: one `data:` line for each chunk, and then [DONE]."""

from collections.abc import Iterable

import orjson
from aiohttp import web

from chiasm.documents import Json
from chiasm_gateway.http.responses import open_event_stream
from chiasm_gateway.openai.response import ResponseBuilder
from chiasm_gateway.routing.streams import ResponseStream

_DONE = b"data: [DONE]\n\n"


async def stream_response(
    request: web.Request, builder: ResponseBuilder, responses: ResponseStream
) -> web.StreamResponse:
    """Writes the chunks of each decoder response as it arrives, in one write."""
    # The headers wait for the first token, so that a failure before it still gets its own HTTP status.
    response = await anext(responses)
    stream = await open_event_stream(request)
    await stream.write(encode_events(builder.chunks(response)))
    async for response in responses:
        await stream.write(encode_events(builder.chunks(response)))
    await stream.write_eof(encode_events(builder.final_chunks(response.usage)) + _DONE)
    return stream


def encode_events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks])
