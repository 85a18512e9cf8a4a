"""The HTTP routes."""

import time
from contextlib import aclosing
from pathlib import Path

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from chiasm.limits import require_media_counts
from chiasm.machine import MIB
from chiasm.settings import GatewayOptions
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway import explanation, failures, schema, translate
from chiasm_gateway.chat_reply import ChatReply
from chiasm_gateway.completion_reply import CompletionReply, merge
from chiasm_gateway.decoders import Decoders, Responses
from chiasm_gateway.guards import Guards, request_id
from chiasm_gateway.media import MediaFetch
from chiasm_gateway.metrics import Metrics, Outcome
from chiasm_gateway.replies import Json, Reply, token_text
from chiasm_gateway.transport import json_reply, read_body, stream_reply

_PLAYGROUND_FILES = {"/": "index.html", "/playground.js": "playground.js", "/playground.css": "playground.css"}
_PLAYGROUND_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}


class Routes:
    def __init__(self, options: GatewayOptions, decoders: Decoders) -> None:
        self._options = options
        self._decoders = decoders
        self._metrics = Metrics(decoders)
        self._started = int(time.time())

    def application(self) -> web.Application:
        guards = Guards(self._options, open_paths={"/health", "/metrics", *_PLAYGROUND_FILES})
        app = web.Application(
            middlewares=[failures.errors_as_json, guards.admit], client_max_size=self._options.max_body_mib * MIB
        )
        app.on_response_prepare.append(guards.add_headers)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/explain", self._explain)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._get_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", self._expose_metrics)
        for path in _PLAYGROUND_FILES:
            app.router.add_get(path, _playground)
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        with self._metrics.request() as outcome:
            chat, generate, outcome.model = await self._read_chat(request)
            reply = ChatReply(chat, request_id(request), outcome.model)
            return await self._answer(request, chat, reply, self._decoders.generate(outcome.model, generate), outcome)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        with self._metrics.request() as outcome:
            completion = await read_body(request, schema.CompletionRequest.parse)
            outcome.model = self._decoders.find(completion.model).served_names[0]
            requests = translate.completion_requests(completion, request_id(request))
            streams = [self._decoders.generate(outcome.model, each) for each in requests]
            responses = streams[0] if len(streams) == 1 else merge(streams, completion.n)
            reply = CompletionReply(completion, request_id(request), outcome.model)
            return await self._answer(request, completion, reply, responses, outcome)

    async def _explain(self, request: web.Request) -> web.Response:
        _, generate, model = await self._read_chat(request)
        return json_reply(explanation.describe(await self._decoders.ask(model, "Explain", generate), model))

    async def _tokenize(self, request: web.Request) -> web.Response:
        given = await read_body(request, schema.TokenizeRequest.parse)
        tokenize, links = translate.tokenize_request(given)
        description = await self._attach_media(given, links)
        result: wire.TokenizeResponse = await self._decoders.ask(description.served_names[0], "Tokenize", tokenize)
        return json_reply(
            {
                "count": len(result.token_ids),
                "max_model_len": description.max_model_len,
                "tokens": list(result.token_ids),
                "token_strs": list(map(token_text, result.pieces)) if given.return_token_strs else None,
            }
        )

    async def _detokenize(self, request: web.Request) -> web.Response:
        given = await read_body(request, schema.DetokenizeRequest.parse)
        model = self._decoders.find(given.model).served_names[0]
        result = await self._decoders.ask(model, "Detokenize", wire.DetokenizeRequest(token_ids=given.tokens))
        return json_reply({"prompt": result.text})

    async def _list_models(self, request: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": [self._model_card(name) for name in self._decoders.models()]})

    async def _get_model(self, request: web.Request) -> web.Response:
        return json_reply(self._model_card(request.match_info["name"]))

    async def _health(self, request: web.Request) -> web.Response:
        self._decoders.require_healthy()
        return json_reply({"status": "ok"})

    async def _expose_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def _read_chat(self, request: web.Request) -> tuple[schema.ChatRequest, wire.GenerateRequest, str]:
        own_id = request_id(request)

        def parse(body: bytes) -> tuple[schema.ChatRequest, wire.GenerateRequest, list[translate.Link]]:
            chat = schema.ChatRequest.parse(body)
            return chat, *translate.chat_request(chat, own_id)

        chat, generate, links = await read_body(request, parse)
        return chat, generate, (await self._attach_media(chat, links)).served_names[0]

    async def _attach_media(
        self, given: schema.ModelRequest, links: list[translate.Link]
    ) -> wire.DecoderDescribeResponse:
        """Nothing is fetched for a request that its model would refuse."""
        description = self._decoders.find(given.model)
        if links:
            require_media_counts((link.media for link in links), description.media_limits)
            await MediaFetch(self._options).fill(links)
        return description

    async def _answer(
        self,
        request: web.Request,
        given: schema.GenerationRequest,
        reply: Reply,
        responses: Responses,
        outcome: Outcome,
    ) -> web.StreamResponse:
        async with aclosing(self._metrics.watch(outcome, responses)) as watched:
            if given.stream:
                return await stream_reply(request, reply, watched)
            return json_reply(reply.whole([response async for response in watched]))

    def _model_card(self, name: str) -> Json:
        context = self._decoders.find(name).max_model_len
        return {"id": name, "object": "model", "created": self._started, "owned_by": "chiasm", "max_model_len": context}


async def _playground(request: web.Request) -> web.FileResponse:
    return web.FileResponse(
        Path(__file__).with_name("playground") / _PLAYGROUND_FILES[request.path], headers=_PLAYGROUND_HEADERS
    )
