"""The gateway's calls to the decoders: which one gets a request, and which one next if that fails."""

import asyncio
import copy
import hashlib
import logging
import time
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message

from chiasm.errors import ChiasmError, UnavailableError
from chiasm.net.quarantine import Crashes, Quarantine
from chiasm.net.rpc import STOPPING, UNREACHABLE, error_from_status
from chiasm.net.uploads import Files, can_upload, uploaded
from chiasm.settings import GatewayOptions
from chiasm.system.resources import MIB
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway import metrics
from chiasm_gateway.routing.discovery import Decoder, Directory, Model, serving
from chiasm_gateway.routing.failover import Failure, Tries
from chiasm_gateway.routing.multiplexer import Line, Responses
from chiasm_gateway.routing.ranking import EARLY_USAGE, Request, needs_encoder, prompted, rank
from chiasm_gateway.routing.resume_state import AnswerSoFar
from chiasm_gateway.routing.usage import Tally, estimate_tokens

log = logging.getLogger(__name__)

_SHARED_BYTES = 4 * MIB  # a larger request would hold up those behind it on a line
_POLL_SECONDS = 0.2
_NO_FILES: Files = {}
_DIFFERENT_IN_A_RETRY = {"request_id", "traceparent", "so_far", "early_usage"}

_Request = TypeVar("_Request", bound=Request)


@dataclass
class _Call:
    """One request on its way from decoder to decoder."""

    model: Model
    request: Request
    tries: Tries
    waits_for_restart: bool
    answer: AnswerSoFar = field(default_factory=AnswerSoFar)
    revision: Hashable = None  # of the last decoder
    passed: set[Decoder] = field(default_factory=set)  # they are asked again only after a wait
    error: UnavailableError | None = None  # of the last try


class Decoders:
    def __init__(self, directory: Directory, options: GatewayOptions) -> None:
        self._directory = directory
        self._options = options
        self._lines: dict[Decoder, Line] = {}
        self._quarantine = Quarantine()
        # A decoder takes one suspect at a time, until its first token, so that another crash points at the right one.
        self._probations: dict[Decoder, Tries] = {}

    async def generate(
        self, model: Model, request: wire.GenerateRequest, tally: Tally, files: Files = _NO_FILES
    ) -> Responses:
        """One unbroken answer, however many decoders it takes. Every response has choices."""
        with self._calling(model, request, tally, waits_for_restart=True) as call:
            while not call.answer.is_whole(request):
                decoder = await self._choose(call)
                call.answer.put_into(request)
                with self._trying(call, decoder):
                    async with (
                        _sending(request, files, decoder) as sent,
                        aclosing(self._open(decoder, sent, tally)) as responses,
                    ):
                        is_first = True
                        async for response in responses:
                            if not response.choices:  # it has only the prompt's usage
                                continue
                            if is_first:
                                self._note_first_response(call, decoder, response)
                                is_first = False
                            tally.buffer.add(call.answer.add(response))
                            yield response
                    return

    async def ask(
        self, model: Model, method: str, request: Request, files: Files = _NO_FILES, tally: Tally | None = None
    ) -> Any:
        """A call with one reply. It is tried on the other decoders too, but only a suspect waits for a restart."""
        with self._calling(model, request, tally, waits_for_restart=False) as call:
            while True:
                decoder = await self._choose(call)
                with self._trying(call, decoder):
                    async with _sending(request, files, decoder) as sent:
                        reply = await getattr(decoder.stub, method)(sent)
                    self._note_progress(call, decoder)
                    return reply

    @contextmanager
    def _calling(self, model: Model, request: Request, tally: Tally | None, waits_for_restart: bool) -> Iterator[_Call]:
        """A request that ends as a suspect goes into the quarantine, where its client's retry finds it."""
        now = time.monotonic()
        earlier = Crashes() if self._quarantine.is_empty(now) else self._quarantine.get(_digest(request), now)
        tries = Tries(self._options.max_tries, self._options.resume_timeout, earlier, now)
        if tally and isinstance(request, wire.GenerateRequest | wire.ScoreRequest):
            tally.estimate = estimate_tokens(request)
        try:
            yield _Call(model, request, tries, waits_for_restart)
        except ChiasmError:
            if tally:
                tally.estimate = 0  # a refusal is free
            raise
        finally:
            if tries.crashes.losses and tries.crashes != earlier:
                self._quarantine.put(_digest(request), tries.crashes, time.monotonic())
            elif earlier.losses and not tries.crashes.losses:
                self._quarantine.clear(_digest(request))

    @contextmanager
    def _trying(self, call: _Call, decoder: Decoder) -> Iterator[None]:
        """Swallows a failure that another decoder might not have, and notes it in the call."""
        call.revision, was_connected = self._directory.revision_of(decoder), decoder.is_connected
        if call.tries.crashes.losses:
            self._probations.setdefault(decoder, call.tries)
        decoder.in_flight += 1
        try:
            yield
        except (grpc.RpcError, UnavailableError) as failure:
            error = error_from_status(failure, "decoder") if isinstance(failure, grpc.RpcError) else failure
            if not isinstance(error, UnavailableError):
                raise error from failure
            if error.code == UNREACHABLE and isinstance(failure, grpc.RpcError):
                self._directory.pool.set_problem(decoder, error)
                kind = Failure.MISSED if not was_connected else Failure.LOST if decoder.is_silent else Failure.CRASHED
            else:  # an older decoder passes on the code of an encoder that it has lost
                kind = {STOPPING: Failure.MISSED, UNREACHABLE: Failure.LOST}.get(error.code or "", Failure.REFUSED)
            call.tries.note(kind, bool(call.answer.tokens), time.monotonic())
            call.passed.add(decoder)
            call.error = error
        finally:
            decoder.in_flight -= 1
            self._end_probation(call, decoder)

    def _note_first_response(self, call: _Call, decoder: Decoder, response: wire.GenerateResponse) -> None:
        if call.answer.tokens:
            call.answer.require_continuation(response)
            metrics.RESUMPTIONS.labels(call.model.name).inc()
            log.info("The answer is resumed on the decoder at %s", decoder.address)
        self._note_progress(call, decoder)

    def _note_progress(self, call: _Call, decoder: Decoder) -> None:
        call.tries.note_progress()
        self._end_probation(call, decoder)

    def _end_probation(self, call: _Call, decoder: Decoder) -> None:
        if self._probations.get(decoder) is call.tries:
            del self._probations[decoder]

    async def _choose(self, call: _Call) -> Decoder:
        """The decoder for the next try. If there is none, it waits as long as the call may, and then raises."""
        tries = call.tries
        tries.require_another()
        if not (call.error or tries.crashes.losses):
            return (await self._ready(call))[0]
        while True:
            ready: list[Decoder] = []
            with suppress(UnavailableError):
                ready = await self._ready(call)
            if tries.is_confined(now := time.monotonic()):
                ready = [each for each in ready if each.ready_since > tries.crashes.since]
                ready = [each for each in ready if each not in self._probations]
            if others := [each for each in ready if each not in call.passed]:
                return others[0]
            if not (tries.may_wait(now) and (call.waits_for_restart or tries.crashes.losses)):
                raise self._giving_up(call)
            call.passed.clear()
            await asyncio.sleep(_POLL_SECONDS)

    async def _ready(self, call: _Call) -> list[Decoder]:
        """The best first. An answer that has begun stays with its revision."""
        if not call.answer.tokens:
            return rank(call.request, await self._directory.decoders(call.model, needs_encoder(call.request)))
        peers = serving(call.model, self._directory.pool.peers)
        return rank(call.request, [each for each in peers if self._directory.revision_of(each) == call.revision])

    def _giving_up(self, call: _Call) -> UnavailableError:
        waited = f"{self._options.resume_timeout:g} seconds (--resume-timeout)"
        if call.tries.crashes.losses:
            problem = f"The decoder crashed during this request, and no restarted one could take it within {waited}."
        elif call.error and not (call.error.code == UNREACHABLE and call.waits_for_restart):
            return call.error
        else:
            problem = f"{call.error} No other could go on with it within {waited}."
        return UnavailableError(problem, code=UNREACHABLE)

    def _open(self, decoder: Decoder, request: wire.GenerateRequest, tally: Tally) -> Responses:
        request.early_usage = bool(decoder.report and EARLY_USAGE not in decoder.report.missing_features)
        if not (decoder.report and decoder.report.description.generates_many) or request.ByteSize() > _SHARED_BYTES:
            return self._alone(decoder, request, tally)
        if decoder not in self._lines:
            self._lines[decoder] = Line(decoder.stub, partial(self._lines.pop, decoder))
        return self._lines[decoder].generate(request, tally)

    async def _alone(self, decoder: Decoder, request: wire.GenerateRequest, tally: Tally) -> Responses:
        call = decoder.stub.Generate(request)
        try:
            while (response := await call.read()) is not grpc.aio.EOF:
                tally.usage.MergeFrom(response.usage)
                yield response
        finally:
            call.cancel()


@asynccontextmanager
async def _sending(request: _Request, files: Files, decoder: Decoder) -> AsyncIterator[_Request]:
    """Uploads the files that a request names. A decoder of a release with no `Upload` gets a copy with them inside."""
    prompt = prompted(request)
    if not files or isinstance(prompt, wire.DetokenizeRequest):
        yield request
    elif decoder.report and can_upload(decoder.report.missing_features):
        async with AsyncExitStack() as uploads:
            for data in files.values():
                await uploads.enter_async_context(uploaded(decoder.stub, data, prompt.cache_salt))
            yield request
    else:
        yield _with_files_inside(copy.deepcopy(request), files)


def _with_files_inside(request: Any, files: Files) -> Any:
    chat = request.request.chat if isinstance(request, wire.ScoreRequest) else request.chat
    for part in (part for message in chat.messages for part in message.content):
        if part.media.digest in files:
            part.media.data = files[part.media.digest]
    return request


def _digest(request: Message) -> bytes:
    """Equal for a request and its client's retry."""
    hashed = hashlib.sha256(request.DESCRIPTOR.name.encode())
    for descriptor, value in request.ListFields():
        if descriptor.name in _DIFFERENT_IN_A_RETRY:
            continue
        hashed.update(descriptor.name.encode())
        if isinstance(value, wire.GenerateRequest):
            hashed.update(_digest(value))
        else:
            hashed.update(
                value.SerializeToString(deterministic=True) if isinstance(value, Message) else repr(value).encode()
            )
    return hashed.digest()
