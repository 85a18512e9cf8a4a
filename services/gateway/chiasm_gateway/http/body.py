"""Reading a body and writing a reply, without holding up other streams."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

import orjson
from aiohttp import web

from chiasm.documents import Json
from chiasm.errors import InvalidRequestError
from chiasm.system.resources import MIB
from chiasm.tasks import run_in_thread
from chiasm_gateway.http import errors
from chiasm_gateway.http.json_parts import json_parts
from chiasm_gateway.http.request_context import visit_of
from chiasm_gateway.openai.response import Reply
from chiasm_gateway.routing.multiplexer import Responses

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_INLINE_BYTES = 32 * 1024
_SLICE_BYTES = 256 * 1024

_Parsed = TypeVar("_Parsed")


async def read_body(request: web.Request, parse: Callable[[bytes], _Parsed], patience: float) -> _Parsed:
    """`patience` is in seconds, for each piece."""

    def require_room(size: int, wording: str) -> None:
        if size > request.client_max_size:
            limit = f"{request.client_max_size // MIB} MiB (--max-body-mib)"
            raise errors.TooLargeError(f"The body has {wording}{size} bytes, and the limit is {limit}.")

    require_room(request.content_length or 0, "")
    pieces, size = [], 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(patience):
                piece = await request.content.readany()
            pieces.append(piece)
            require_room(size := size + len(piece), "at least ")
            visit_of(request).account.reserve(len(piece))
    except TimeoutError as error:
        raise errors.SilentClientError(f"The body stopped for {patience} seconds (--client-timeout).") from error
    except web.RequestPayloadError as error:
        raise InvalidRequestError(f"The body cannot be read: {error}") from error
    visit_of(request).account.reserve(size)  # a request is held twice: as it was parsed, and as the decoder is sent it

    def join_and_parse() -> _Parsed:
        body = b"".join(pieces)
        pieces.clear()
        return parse(body)

    return join_and_parse() if size <= _INLINE_BYTES else await run_in_thread(size, join_and_parse)


def json_reply(body: Json) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json")


async def large_json_reply(request: web.Request, body: Json) -> web.StreamResponse:
    """Takes what `json_parts` does. A large body is written a slice at a time, with no copy of the whole."""
    parts = list(json_parts(body))
    if (size := sum(map(len, parts))) <= _SLICE_BYTES:
        return web.Response(body=b"".join(parts), content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(size)})
    await response.prepare(request)
    try:
        unsent = bytearray()
        for part in parts:
            for start in range(0, len(part), _SLICE_BYTES):
                unsent += part[start : start + _SLICE_BYTES]
                if len(unsent) >= _SLICE_BYTES:
                    await response.write(bytes(unsent))
                    await asyncio.sleep(0)
                    unsent.clear()
        await response.write_eof(bytes(unsent))
    except asyncio.CancelledError:  # as by --request-timeout, whose error cannot follow half a body
        if request.transport:
            request.transport.abort()
        raise
    return response


async def stream_reply(request: web.Request, reply: Reply, responses: Responses) -> web.StreamResponse:
    # The headers wait for the first token, so that a failure before it still gets its own status.
    response = await anext(responses)
    stream = web.StreamResponse(headers=_STREAM_HEADERS)
    await stream.prepare(request)
    visit_of(request).stream = stream
    await stream.write(_events(reply.chunks(response)))
    async for response in responses:
        await stream.write(_events(reply.chunks(response)))
    await stream.write_eof(_events(reply.closing_chunks(response.usage)) + b"data: [DONE]\n\n")
    return stream


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join([b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks])
