"""The gateway's calls to the decoders: which one gets a request, and which one next if that fails."""

import asyncio
import hashlib
import logging
import math
import time
from collections.abc import Hashable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeAlias

import grpc

from chiasm.errors import ChiasmError, UnavailableError
from chiasm.machine import MIB
from chiasm.media import has_media
from chiasm.peers import by_affinity
from chiasm.rpc import UNREACHABLE, error_from_status
from chiasm.settings import GatewayOptions
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway import metrics
from chiasm_gateway.directory import Decoder, Directory, Model, serving
from chiasm_gateway.line import Line, Responses
from chiasm_gateway.tries import Tries

log = logging.getLogger(__name__)

_LOAD_TOLERANCE = 1.25  # of the mean, before a conversation leaves the decoder that has its prefix
_SHARED_BYTES = 4 * MIB  # a larger request would hold up those behind it on a line
_OPENING = 256  # characters or tokens of a prompt that is no chat
_POLL_SECONDS = 0.2

_Request: TypeAlias = wire.GenerateRequest | wire.ScoreRequest | wire.TokenizeRequest | wire.DetokenizeRequest


class Decoders:
    def __init__(self, directory: Directory, options: GatewayOptions) -> None:
        self._directory = directory
        self._options = options
        self._lines: dict[Decoder, Line] = {}

    async def generate(self, model: Model, request: wire.GenerateRequest) -> Responses:
        """One unbroken answer, however many decoders it takes."""
        tries, passed = Tries(request, self._options.max_tries, self._options.resume_timeout), set[Decoder]()
        decoder = (await self._rank(model, request))[0]
        while True:
            is_resuming, revision = bool(tries.received), self._directory.revision_of(decoder)
            decoder.in_flight += 1
            try:
                async with aclosing(self._open(decoder, request)) as responses:
                    async for response in responses:
                        if is_resuming:
                            tries.require_continuation(response)
                            metrics.RESUMPTIONS.labels(model.name).inc()
                            log.info("The answer is resumed on the decoder at %s", decoder.address)
                            is_resuming = False
                        tries.received += response.SerializeToString()
                        yield response
                return
            except grpc.RpcError as status:
                error = self._failure(decoder, status)
            except UnavailableError as refusal:
                error = refusal
            finally:
                decoder.in_flight -= 1
            if not isinstance(error, UnavailableError):
                raise error
            if not tries.prepare_next():
                return
            tries.note(error, time.monotonic())
            passed.add(decoder)
            decoder = await self._next(model, request, revision, tries, passed, error)

    async def ask(self, model: Model, method: str, request: _Request) -> Any:
        """A call with one reply. It is tried on the other decoders too, but waits for no restart."""
        for decoder in (await self._rank(model, request))[: self._options.max_tries]:
            decoder.in_flight += 1
            try:
                return await getattr(decoder.stub, method)(request)
            except grpc.RpcError as status:
                if not isinstance(error := self._failure(decoder, status), UnavailableError):
                    break
            finally:
                decoder.in_flight -= 1
        raise error

    async def _next(
        self,
        model: Model,
        request: wire.GenerateRequest,
        revision: Hashable,
        tries: Tries,
        passed: set[Decoder],
        error: UnavailableError,
    ) -> Decoder:
        """An answer that has begun stays with its revision. The decoders in `passed` are asked again after a wait."""
        await asyncio.sleep(tries.delay)
        while True:
            ready: list[Decoder] = []
            if tries.received:
                peers = serving(model, self._directory.pool.peers)
                ready = _ranked(request, [each for each in peers if self._directory.revision_of(each) == revision])
            else:
                with suppress(UnavailableError):
                    ready = await self._rank(model, request)
            if others := [each for each in ready if each not in passed]:
                return others[0]
            if not tries.may_wait(time.monotonic()):
                if error.code != UNREACHABLE:
                    raise error
                waited = f"{self._options.resume_timeout:g} seconds (--resume-timeout)"
                raise UnavailableError(f"{error} No other could go on with it within {waited}.", code=error.code)
            passed.clear()
            await asyncio.sleep(_POLL_SECONDS)

    def _open(self, decoder: Decoder, request: wire.GenerateRequest) -> Responses:
        if not (decoder.report and decoder.report.description.generates_many) or request.ByteSize() > _SHARED_BYTES:
            return self._alone(decoder, request)
        if decoder not in self._lines:
            self._lines[decoder] = Line(decoder.stub, partial(self._lines.pop, decoder))
        return self._lines[decoder].generate(request)

    async def _alone(self, decoder: Decoder, request: wire.GenerateRequest) -> Responses:
        call = decoder.stub.Generate(request)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response
        finally:
            call.cancel()

    def _failure(self, decoder: Decoder, status: grpc.RpcError) -> ChiasmError:
        if (error := error_from_status(status, "decoder")).code == UNREACHABLE:
            self._directory.pool.set_problem(decoder, error)
        return error

    async def _rank(self, model: Model, request: _Request) -> list[Decoder]:
        request = request.request if isinstance(request, wire.ScoreRequest) else request
        needs_encoder = not isinstance(request, wire.DetokenizeRequest) and has_media(request.chat)
        return _ranked(request, await self._directory.decoders(model, needs_encoder))


def _ranked(request: _Request, ready: list[Decoder]) -> list[Decoder]:
    if len(ready) <= 1:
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
