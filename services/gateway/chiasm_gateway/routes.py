"""The HTTP routes."""

import time
import uuid
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from chiasm.errors import InvalidRequestError
from chiasm.machine import MIB
from chiasm.settings import GatewayOptions
from chiasm.v1.decoder_pb2 import GenerateResponse
from chiasm_gateway import failures
from chiasm_gateway.decoders import Decoders
from chiasm_gateway.metrics import Metrics
from chiasm_gateway.replies import ChatReply, Json
from chiasm_gateway.schema import ChatRequest
from chiasm_gateway.translate import to_generate_request

_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class Routes:
    def __init__(self, options: GatewayOptions, decoders: Decoders) -> None:
        self._options = options
        self._decoders = decoders
        self._metrics = Metrics(decoders)
        self._started = int(time.time())

    def application(self) -> web.Application:
        app = web.Application(middlewares=[failures.errors_as_json], client_max_size=self._options.max_body_mib * MIB)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._get_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._expose_metrics)
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with self._metrics.request() as outcome:
            chat = ChatRequest.parse(await self._read_body(request))
            outcome.model = model = self._decoders.find(chat.model).served_names[0]
            request_id = f"chatcmpl-{uuid.uuid4().hex}"
            reply = ChatReply(chat, request_id, model)
            responses = self._decoders.generate(model, to_generate_request(chat, request_id))
            async with aclosing(self._metrics.watch(outcome, responses)) as responses:
                if chat.stream:
                    return await _stream(request, reply, responses)
                return _json(reply.whole([response async for response in responses]))

    async def _list_models(self, request: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._model_card(name) for name in self._decoders.models()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        return _json(self._model_card(request.match_info["name"]))

    async def _health(self, request: web.Request) -> web.Response:
        self._decoders.require_healthy()
        return _json({"status": "ok"})

    async def _expose_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _model_card(self, name: str) -> Json:
        context = self._decoders.find(name).max_model_len
        return {"id": name, "object": "model", "created": self._started, "owned_by": "chiasm", "max_model_len": context}

    async def _read_body(self, request: web.Request) -> bytes:
        limit = f"the limit of {self._options.max_body_mib} MiB (--max-body-mib)"
        if (request.content_length or 0) > request.client_max_size:
            raise failures.TooLargeError(f"The body has {request.content_length} bytes, more than {limit}.")
        try:
            return await request.read()
        except web.HTTPRequestEntityTooLarge as error:
            raise failures.TooLargeError(f"The body is larger than {limit}.") from error
        except web.RequestPayloadError as error:
            raise InvalidRequestError(f"The body cannot be read: {error}") from error


async def _stream(
    request: web.Request, reply: ChatReply, responses: AsyncGenerator[GenerateResponse, None]
) -> web.StreamResponse:
    # The headers wait for the first token, so that a failure before it still gets its own status.
    response = await anext(responses)
    stream = web.StreamResponse(headers=_STREAM_HEADERS)
    with suppress(ConnectionError):  # the client left
        await stream.prepare(request)
        await stream.write(_events(reply.chunks(response)))
        try:
            async for response in responses:
                await stream.write(_events(reply.chunks(response)))
            ending = _events(reply.closing_chunks(response.usage)) + b"data: [DONE]\n\n"
        except ConnectionError:
            raise
        except Exception as error:
            ending = _events([failures.describe(error)])
        await stream.write_eof(ending)
    return stream


def _events(chunks: Iterable[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks)


def _json(body: Json) -> web.Response:
    return web.Response(body=orjson.dumps(body), content_type="application/json")
