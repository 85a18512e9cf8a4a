"""The gateway's side of the decoders: which models they serve, and which one gets a request."""

import hashlib
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple, TypeAlias

import grpc
from google.protobuf.message import Message

from chiasm.errors import ChiasmError, DeadlineError, InvalidRequestError, NotFoundError, UnavailableError
from chiasm.peers import PROBE_TIMEOUT, Peer, PeerPool, by_affinity
from chiasm.rpc import UNREACHABLE, error_from_status
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.decoder_pb2_grpc import DecoderStub

_LOAD_TOLERANCE = 1.25  # of the mean, before a conversation leaves the decoder that has its prefix
_ATTEMPTS = 2
_OPENING = 256  # characters or tokens of a prompt that is no chat


class Report(NamedTuple):
    description: wire.DecoderDescribeResponse
    load: wire.DecoderLoadResponse


_Decoder: TypeAlias = Peer[Any, Report]
Responses: TypeAlias = AsyncGenerator[wire.GenerateResponse, None]


class Decoders:
    def __init__(self, addresses: list[str], timeout: float | None) -> None:
        self.pool = PeerPool("decoder", addresses, DecoderStub, _probe)
        self._timeout = timeout

    def models(self) -> dict[str, wire.DecoderDescribeResponse]:
        """By every served name. A model stays listed while its decoder restarts."""
        descriptions = [peer.report.description for peer in self.pool.peers if peer.report]
        return {name: description for description in descriptions for name in description.served_names}

    def find(self, name: str | None) -> wire.DecoderDescribeResponse:
        """The name may be left out if there is only one model."""
        models = self.models()
        if name in models:
            return models[name]
        self.pool.ready()  # or the name may be right, and its decoder still loading
        if name is not None:
            raise NotFoundError(
                f"The model {name[:200]!r} is not served here. Served: {', '.join(models)}.",
                param="model",
                code="model_not_found",
            )
        if len({description.served_names[0] for description in models.values()}) > 1:
            raise InvalidRequestError(f"model is required. Served: {', '.join(models)}.", param="model")
        return next(iter(models.values()))

    def require_healthy(self) -> None:
        problems = [peer.report.load.encoder_problem for peer in self.pool.ready() if peer.report]
        if all(problems):
            raise UnavailableError(problems[0])

    async def generate(self, model: str, request: wire.GenerateRequest) -> Responses:
        """A decoder that fails before its first token is replaced by the next best."""
        *spares, last = self._rank(model, request)[:_ATTEMPTS]
        for decoder in (*spares, last):
            has_answered = False
            try:
                async with aclosing(self._call(decoder, request)) as responses:
                    async for response in responses:
                        has_answered = True
                        yield response
                return
            except UnavailableError:
                if has_answered or decoder is last:
                    raise

    async def ask(self, model: str, method: str, request: Message) -> Any:
        """A call that generates nothing."""
        decoder = self._rank(model, request)[0]
        try:
            return await getattr(decoder.stub, method)(request, timeout=self._timeout)
        except grpc.RpcError as status:
            raise self._failure(decoder, status) from status

    async def _call(self, decoder: _Decoder, request: wire.GenerateRequest) -> Responses:
        decoder.in_flight += 1
        call = decoder.stub.Generate(request, timeout=self._timeout)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                yield response
        except grpc.RpcError as status:
            raise self._failure(decoder, status) from status
        finally:
            call.cancel()
            decoder.in_flight -= 1

    def _failure(self, decoder: _Decoder, status: grpc.RpcError) -> ChiasmError:
        error = error_from_status(status, "decoder")
        if error.code == UNREACHABLE:
            self.pool.set_problem(decoder, error)
        if isinstance(error, DeadlineError):
            return DeadlineError(f"The request took more than {self._timeout} seconds (--request-timeout).")
        return error

    def _rank(self, model: str, request: Message) -> list[_Decoder]:
        ready = [peer for peer in self.pool.ready() if peer.report and model in peer.report.description.served_names]
        if not ready:
            raise UnavailableError(f"No decoder of {model} is ready.")
        if len(ready) == 1:
            return ready
        most = math.ceil(_LOAD_TOLERANCE * (sum(peer.in_flight for peer in ready) + 1) / len(ready))
        return sorted(by_affinity(_conversation_key(request), ready), key=lambda peer: peer.in_flight >= most)


async def _probe(stub: Any) -> Report:
    description = await stub.Describe(wire.DecoderDescribeRequest(), timeout=PROBE_TIMEOUT)
    return Report(description, await stub.Load(wire.DecoderLoadRequest(), timeout=PROBE_TIMEOUT))


def _conversation_key(request: Message) -> bytes:
    """What later turns and new questions have in common: the first question's picture, or else its text."""
    if not isinstance(request, wire.GenerateRequest):
        return b""
    parts = next((message.content for message in request.chat.messages if message.role == "user"), ())
    picture = next((part.media.data for part in parts if part.HasField("media")), None)
    opening = f"{request.raw_text.text[:_OPENING]}{request.token_ids.ids[:_OPENING]}"
    return hashlib.sha256(picture or "".join([opening, *(part.text for part in parts)]).encode()).digest()
