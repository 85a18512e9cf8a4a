"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from pathlib import Path
from typing import TypeVar

from aiohttp import web

from chiasm.documents import Json
from chiasm.errors import InvalidRequestError, UnavailableError
from chiasm.http_client import REVISION_HEADER
from chiasm.limits import MAX_TOP_LOGPROBS, require_media_counts
from chiasm.settings import GatewayOptions
from chiasm.system.resources import MIB
from chiasm.telemetry.metrics import show_metrics
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway import metrics
from chiasm_gateway.http import errors
from chiasm_gateway.http.admission import Admission
from chiasm_gateway.http.auth import Guards
from chiasm_gateway.http.body import json_reply, large_json_reply, read_body, stream_reply
from chiasm_gateway.http.json_parts import GrowingArray
from chiasm_gateway.http.observability import Observer, watch
from chiasm_gateway.http.request_context import Visit, visit_of
from chiasm_gateway.media.fetch import MediaFetch
from chiasm_gateway.openai import explain_response, schema, to_grpc
from chiasm_gateway.openai.chat_response import ChatReply
from chiasm_gateway.openai.completion_response import CompletionReply, merge
from chiasm_gateway.openai.logprobs import logprob_entries
from chiasm_gateway.openai.response import Reply, require_reply_fits, token_text
from chiasm_gateway.routing.discovery import Directory, Model
from chiasm_gateway.routing.multiplexer import Responses
from chiasm_gateway.routing.router import Decoders

_PLAYGROUND_FILES = {"/": "index.html", "/playground.js": "playground.js", "/playground.css": "playground.css"}
_PLAYGROUND_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:", "Cache-Control": "no-cache"}
_SCORED_PER_TURN, _TOKENIZED_PER_TURN = 128, 8192  # tokens become JSON before other requests get the event loop

_Chat = TypeVar("_Chat", bound=schema.ChatRequest)
_Given = TypeVar("_Given", bound=schema.ModelRequest)
_Wire = TypeVar("_Wire")


class Routes:
    def __init__(self, options: GatewayOptions, directory: Directory) -> None:
        self.admission = Admission(options)
        self.is_stopping = False
        self._options = options
        self._directory = directory
        self._decoders = Decoders(directory, options)
        self._started = int(time.time())

    def application(self) -> web.Application:
        guards = Guards(self._options, open_paths={"/health", "/metrics", *_PLAYGROUND_FILES})
        answering = {"/v1/chat/completions": self._chat, "/v1/completions": self._complete}
        observer = Observer(set(answering), self._options.log_requests)
        app = web.Application(
            middlewares=[errors.errors_as_json, observer.observe, guards.admit, self.admission.admit],
            client_max_size=self._options.max_body_mib * MIB,
        )
        app.on_response_prepare.append(guards.add_headers)
        for path, handler in answering.items():
            app.router.add_post(path, handler)
        app.router.add_post("/v1/explain", self._explain)
        app.router.add_post("/v1/chat/score", self._score)
        app.router.add_post("/tokenize", self._tokenize)
        app.router.add_post("/detokenize", self._detokenize)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{name:.+}", self._get_model)
        app.router.add_get("/health", self._health)
        app.router.add_get("/metrics", show_metrics)
        for path in _PLAYGROUND_FILES:
            app.router.add_get(path, _playground)
        return app

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        chat, generate, model = await self._read_chat(request, schema.ChatRequest)
        visit = visit_of(request)
        _check_reply_size(visit, chat, [generate], model)
        reply = ChatReply(chat, visit.id, model.name, visit.reply_buffer)
        return await _answer(
            request, chat, reply, self._decoders.generate(model, generate, visit.new_tally(), visit.files)
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        visit = visit_of(request)
        completion, generates = await self._read(request, schema.CompletionRequest, to_grpc.completion_requests)
        model = self._find(request, completion.model)
        _check_reply_size(visit, completion, generates, model)
        streams = [self._decoders.generate(model, each, visit.new_tally()) for each in generates]
        responses = streams[0] if len(streams) == 1 else merge(streams, completion.n)
        reply = CompletionReply(completion, visit.id, model.name, visit.reply_buffer)
        return await _answer(request, completion, reply, responses)

    async def _explain(self, request: web.Request) -> web.Response:
        _, generate, model = await self._read_chat(request, schema.ChatRequest)
        explained = await self._decoders.ask(model, "Explain", generate, visit_of(request).files)
        return json_reply(explain_response.describe(explained, model.name, visit_of(request).ignored_fields))

    async def _score(self, request: web.Request) -> web.StreamResponse:
        given, generate, model = await self._read_chat(request, schema.ScoreRequest)
        scoring = wire.ScoreRequest(request=generate, answer_token_ids=given.answer_token_ids)
        tally, tokens = visit_of(request).new_tally(), min(len(given.answer_token_ids), model.max_model_len)
        top_logprobs = min(given.top_logprobs, MAX_TOP_LOGPROBS)
        require_reply_fits(tally.buffer, tokens, top_logprobs, f"{tokens} tokens and top_logprobs={top_logprobs}")
        scored: wire.ScoreResponse = await self._decoders.ask(model, "Score", scoring, visit_of(request).files, tally)
        tally.usage, logprobs = scored.usage, GrowingArray(tally.buffer)
        for start in range(0, len(scored.logprobs), _SCORED_PER_TURN):
            logprobs.add(logprob_entries(scored.logprobs[start : start + _SCORED_PER_TURN]))
            await asyncio.sleep(0)
        return await large_json_reply(request, {"object": "chat.score", "model": model.name, "logprobs": logprobs})

    async def _tokenize(self, request: web.Request) -> web.StreamResponse:
        visit = visit_of(request)
        given, translated = await self._read(request, schema.TokenizeRequest, to_grpc.tokenize_request)
        tokenize, links = translated
        model = await self._attach_media(request, given, links)
        result: wire.TokenizeResponse = await self._decoders.ask(model, "Tokenize", tokenize, visit.files)
        tokens, texts = GrowingArray(visit.reply_buffer), GrowingArray(visit.reply_buffer)
        for start in range(0, len(result.token_ids), _TOKENIZED_PER_TURN):
            tokens.add(result.token_ids[start : start + _TOKENIZED_PER_TURN])
            texts.add(list(map(token_text, result.pieces[start : start + _TOKENIZED_PER_TURN])))
            await asyncio.sleep(0)
        body: Json = {"count": len(result.token_ids), "max_model_len": model.max_model_len, "tokens": tokens}
        return await large_json_reply(request, body | {"token_strs": texts if given.return_token_strs else None})

    async def _detokenize(self, request: web.Request) -> web.Response:
        given, detokenize = await self._read(request, schema.DetokenizeRequest, to_grpc.detokenize_request)
        model = self._find(request, given.model)
        result = await self._decoders.ask(model, "Detokenize", detokenize)
        return json_reply({"prompt": result.text})

    async def _list_models(self, request: web.Request) -> web.Response:
        cards = [self._model_card(name, model) for name, model in self._directory.models().items()]
        return json_reply({"object": "list", "data": cards})

    async def _get_model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return json_reply(self._model_card(name, self._find(request, name)))

    async def _health(self, request: web.Request) -> web.Response:
        if self.is_stopping:
            raise UnavailableError("The gateway is shutting down.")
        self._directory.require_healthy()
        return json_reply({"status": "ok"})

    async def _read(
        self, request: web.Request, shape: type[_Given], to_wire: Callable[[_Given, Visit], _Wire]
    ) -> tuple[_Given, _Wire]:
        """Reads and checks the body, and returns it together with its translation for the decoder."""
        visit = visit_of(request)

        def parse(body: bytes) -> tuple[_Given, _Wire]:
            given = shape.parse(body)
            ignored = given.ignored_fields()
            if ignored and self._options.strict_requests:
                problem = f"The request has unknown fields, which --strict-requests refuses: {', '.join(ignored)}."
                raise InvalidRequestError(problem, param=ignored[0], code="unsupported_parameter")
            visit.ignored_fields = ignored
            metrics.IGNORED_FIELDS.inc(len(ignored))
            return given, to_wire(given, visit)

        return await read_body(request, parse, self._options.client_timeout)

    async def _read_chat(self, request: web.Request, shape: type[_Chat]) -> tuple[_Chat, wire.GenerateRequest, Model]:
        chat, translated = await self._read(request, shape, to_grpc.chat_request)
        generate, links = translated
        return chat, generate, await self._attach_media(request, chat, links)

    def _find(self, request: web.Request, name: str | None) -> Model:
        model = self._directory.find(name, request.headers.get(REVISION_HEADER, ""))
        visit_of(request).model = model.name
        return model

    async def _attach_media(self, request: web.Request, given: schema.Conversation, links: list[to_grpc.Link]) -> Model:
        """Nothing is fetched for a request that its model would refuse."""
        model = self._find(request, given.model)
        if links:
            require_media_counts((link.media for link in links), model.media_limits)
            visit = visit_of(request)
            visit.files = await MediaFetch(self._options, visit.account).fill(links)
            given.forget_urls()
            links.clear()
        return model

    def _model_card(self, name: str, model: Model) -> Json:
        context = model.max_model_len
        return {"id": name, "object": "model", "created": self._started, "owned_by": "chiasm", "max_model_len": context}


def _check_reply_size(
    visit: Visit, given: schema.GenerationRequest, generates: list[wire.GenerateRequest], model: Model
) -> None:
    """With no max_tokens, a reply is only counted as it grows. A value out of range is the decoder's to refuse."""
    first, choices = generates[0], given.n * len(generates)
    top_logprobs = first.top_logprobs if first.HasField("top_logprobs") else None
    max_tokens = first.stopping.max_tokens
    if given.stream or max_tokens > model.max_model_len or (top_logprobs or 0) > MAX_TOP_LOGPROBS:
        return
    cause = f"n={choices}, max_tokens={max_tokens} and top_logprobs={top_logprobs or 0}"
    require_reply_fits(visit.reply_buffer, choices * max_tokens, top_logprobs, cause)


async def _answer(
    request: web.Request, given: schema.GenerationRequest, reply: Reply, responses: Responses
) -> web.StreamResponse:
    async with aclosing(watch(visit_of(request), responses)) as watched:
        if given.stream:
            return await stream_reply(request, reply, watched)
        async for response in watched:
            reply.keep(response)
    return await large_json_reply(request, reply.whole())


async def _playground(request: web.Request) -> web.FileResponse:
    return web.FileResponse(
        Path(__file__).with_name("playground") / _PLAYGROUND_FILES[request.path], headers=_PLAYGROUND_HEADERS
    )
