"""The gateway's calls to the decoders: which one gets a request, and what happens when it fails."""

import hashlib
import math
from contextlib import aclosing
from functools import partial
from typing import Any, TypeAlias

import grpc

from chiasm.errors import ChiasmError, DeadlineError, UnavailableError
from chiasm.machine import MIB
from chiasm.peers import by_affinity
from chiasm.rpc import UNREACHABLE, error_from_status
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.directory import Decoder, Directory, Model
from chiasm_gateway.line import Line, Responses

_LOAD_TOLERANCE = 1.25  # of the mean, before a conversation leaves the decoder that has its prefix
_SHARED_BYTES = 4 * MIB  # a larger request would hold up those behind it on a line
_OPENING = 256  # characters or tokens of a prompt that is no chat

_Request: TypeAlias = wire.GenerateRequest | wire.ScoreRequest | wire.TokenizeRequest | wire.DetokenizeRequest


class Decoders:
    def __init__(self, directory: Directory, timeout: float | None) -> None:
        self._directory = directory
        self._timeout = timeout
        self._lines: dict[Decoder, Line] = {}

    async def generate(self, model: Model, request: wire.GenerateRequest) -> Responses:
        """A decoder that fails before its first token is replaced, once, by the next best."""
        first, has_answered = (await self._rank(model, request))[0], False
        try:
            async with aclosing(self._call(first, request)) as responses:
                async for response in responses:
                    has_answered = True
                    yield response
            return
        except UnavailableError as error:
            if has_answered:
                raise
            others = [each for each in await self._rank(model, request) if each is not first]
            if not (others := others + [first] * (error.code == STOPPING)):  # its successor may have its address
                raise
        async with aclosing(self._call(others[0], request)) as responses:
            async for response in responses:
                yield response

    async def ask(self, model: Model, method: str, request: _Request) -> Any:
        """A call with one reply."""
        decoder = (await self._rank(model, request))[0]
        decoder.in_flight += 1
        try:
            return await getattr(decoder.stub, method)(request, timeout=self._timeout)
        except grpc.RpcError as status:
            raise self._failure(decoder, status) from status
        finally:
            decoder.in_flight -= 1

    async def _call(self, decoder: Decoder, request: wire.GenerateRequest) -> Responses:
        decoder.in_flight += 1
        try:
            async with aclosing(self._open(decoder, request)) as responses:
                async for response in responses:
                    yield response
        except (grpc.RpcError, DeadlineError) as status:
            raise self._failure(decoder, status) from status
        finally:
            decoder.in_flight -= 1

    def _open(self, decoder: Decoder, request: wire.GenerateRequest) -> Responses:
        if not (decoder.report and decoder.report.description.generates_many) or request.ByteSize() > _SHARED_BYTES:
            return self._alone(decoder, request)
        if decoder not in self._lines:
            self._lines[decoder] = Line(decoder.stub, partial(self._lines.pop, decoder))
        return self._lines[decoder].generate(request, self._timeout)

    async def _alone(self, decoder: Decoder, request: wire.GenerateRequest) -> Responses:
        call = decoder.stub.Generate(request, timeout=self._timeout)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response
        finally:
            call.cancel()

    def _failure(self, decoder: Decoder, status: grpc.RpcError | ChiasmError) -> ChiasmError:
        error = status if isinstance(status, ChiasmError) else error_from_status(status, "decoder")
        if error.code == UNREACHABLE:
            self._directory.pool.set_problem(decoder, error)
        if isinstance(error, DeadlineError):
            return DeadlineError(f"The request took more than {self._timeout} seconds (--request-timeout).")
        return error

    async def _rank(self, model: Model, request: _Request) -> list[Decoder]:
        request = request.request if isinstance(request, wire.ScoreRequest) else request
        messages = () if isinstance(request, wire.DetokenizeRequest) else request.chat.messages
        has_media = any(part.HasField("media") for message in messages for part in message.content)
        ready = await self._directory.decoders(model, has_media)
        if len(ready) == 1:
            return ready
        most = math.ceil(_LOAD_TOLERANCE * (sum(peer.in_flight for peer in ready) + 1) / len(ready))
        return sorted(by_affinity(_conversation_key(request), ready), key=lambda peer: peer.in_flight >= most)


def _conversation_key(request: _Request) -> bytes:
    """What later turns and new questions have in common: the first question's picture, or else its text."""
    if not isinstance(request, wire.GenerateRequest):
        return b""
    parts = next((message.content for message in request.chat.messages if message.role == "user"), ())
    picture = next((part.media.data for part in parts if part.HasField("media")), None)
    opening = f"{request.raw_text.text[:_OPENING]}{request.token_ids.ids[:_OPENING]}"
    return hashlib.sha256(picture or "".join([opening, *(part.text for part in parts)]).encode()).digest()
