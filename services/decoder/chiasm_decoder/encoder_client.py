"""The decoder's side of the encoders: which one gets which unit, and what happens when one fails."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import grpc

from chiasm.errors import ChiasmError, InvalidRequestError, MismatchError, NotFoundError, UnavailableError
from chiasm.media import by_digest, digest_of, kind_of
from chiasm.models.fingerprint import Fingerprints, require_match
from chiasm.net import features
from chiasm.net.admission import MemoryAccount
from chiasm.net.quarantine import QUARANTINE_SECONDS, TOO_MANY_TRIES, Crashes, Quarantine
from chiasm.net.replica_pool import PROBE_TIMEOUT, Peer, PeerPool, by_affinity
from chiasm.net.rpc import UNREACHABLE, error_from_status
from chiasm.net.uploads import Uploads, can_upload, is_large, uploaded
from chiasm.tasks import gather_or_cancel
from chiasm.v1 import encoder_pb2 as wire
from chiasm.v1.common_pb2 import Fingerprint, Media, Origin
from chiasm.v1.encoder_pb2_grpc import EncoderStub
from chiasm_decoder.request import Embedding, Unit

_ATTEMPTS = 3
_MAX_LOSSES = 2  # of encoders at work on one file, before it is encoded once; it must not go on to kill them all

_Encoder: TypeAlias = Peer[Any, wire.EncoderDescribeResponse]
_Result = TypeVar("_Result")
Deliver: TypeAlias = Callable[[Unit, Embedding], None]


class Caller(NamedTuple):
    origin: Origin
    deadline: float | None  # on the `time.monotonic` clock
    account: MemoryAccount  # for the memory that the request holds

    def seconds_left(self) -> float | None:
        return None if self.deadline is None else self.deadline - time.monotonic()


@dataclass(frozen=True)
class Item:
    """A picture or a video of a request, with its layout."""

    place: str  # in the request, for errors
    media: Media
    data: bytes  # the file, so that any encoder can be asked until the request ends
    plan: wire.PlanResponse
    row_bytes: int  # of one slot's embedding

    @cached_property
    def slots(self) -> dict[Unit, int]:
        counts = [segment.slots for segment in self.plan.layout if segment.slots]
        variant = by_digest(self.media).SerializeToString()
        return {Unit(self.plan.digest, variant, number): count for number, count in enumerate(counts)}


class Encoders:
    def __init__(self, addresses: list[str], fingerprints: Fingerprints, tls_dir: str | None) -> None:
        self._fingerprints = fingerprints
        self._quarantine = Quarantine()
        self.uploads = Uploads()  # the files that callers have sent apart from their requests
        self.pool = PeerPool("encoder", addresses, EncoderStub, self._probe, tls_dir)

    def problem(self) -> str:
        try:
            self.pool.ready()
        except ChiasmError as error:
            return str(error)
        return ""

    async def plan(self, media: Mapping[str, Media], caller: Caller, *, decode_frames: bool = False) -> list[Item]:
        """`media` is keyed by place in the request. An older encoder plans without `decode_frames`."""
        return await gather_or_cancel(self._plan(place, file, caller, decode_frames) for place, file in media.items())

    async def encode(self, item: Item, units: Iterable[Unit], deliver: Deliver, caller: Caller) -> None:
        """Delivers each unit as it arrives."""
        await self._encode(item, list(units), deliver, caller, _ATTEMPTS)
        self._quarantine.clear(_file_key(item.media, caller))

    async def _probe(self, stub: Any) -> wire.EncoderDescribeResponse:
        request = wire.EncoderDescribeRequest(sampled_weights=True)
        description: wire.EncoderDescribeResponse = await stub.Describe(request, timeout=PROBE_TIMEOUT)
        require_match(await self._fingerprints.comparable_to(description.fingerprint), description.fingerprint)
        return description

    async def _plan(self, place: str, media: Media, caller: Caller, decode_frames: bool) -> Item:
        if data := media.data:  # each read of the field copies the file
            media.digest = await digest_of(data, media.digest)
        elif not (data := self.uploads.get(caller.origin.cache_salt, media.digest)):
            problem = "has no bytes, and no open Upload has its digest" if media.digest else "is empty"
            raise InvalidRequestError(f"The {kind_of(media)} {problem}.", param=place)

        async def ask(stub: Any, fingerprint: Fingerprint, sent: Media) -> wire.PlanResponse:
            request = wire.PlanRequest(media=sent, fingerprint=fingerprint, origin=caller.origin)
            request.decode_frames = decode_frames and "PlanRequest.decode_frames" in _description(encoder).features
            plan: wire.PlanResponse = await stub.Plan(request, timeout=caller.seconds_left())
            return plan

        attempts = _ATTEMPTS
        while True:
            encoder = by_affinity(_key(media.digest, 0), self.pool.ready())[0]
            try:
                return Item(
                    place, media, data, await self._call(encoder, place, media, data, ask, caller), _row_bytes(encoder)
                )
            except (UnavailableError, MismatchError):
                if not (attempts := attempts - 1):
                    raise

    async def _encode(self, item: Item, units: list[Unit], deliver: Deliver, caller: Caller, attempts: int) -> None:
        async def ask(missing: dict[int, Unit], stub: Any, fingerprint: Fingerprint, sent: Media) -> None:
            request = wire.EncodeRequest(media=sent, fingerprint=fingerprint, units=list(missing), origin=caller.origin)
            call = stub.Encode(request, timeout=caller.seconds_left())
            try:
                data = bytearray()
                async for chunk in call:
                    data += chunk.data
                    if chunk.first_row + chunk.rows == item.slots[missing[chunk.unit]]:
                        deliver(missing.pop(chunk.unit), Embedding(chunk.dtype, data))
                        data = bytearray()
            finally:
                call.cancel()
            if missing:
                raise ChiasmError(f"An encoder ended its stream without the units {list(missing)}.")

        async def pull(encoder: _Encoder, share: list[Unit]) -> None:
            missing = {unit.number: unit for unit in share}
            try:
                await self._call(encoder, item.place, item.media, item.data, partial(ask, missing), caller)
            except (UnavailableError, MismatchError):
                if not missing:  # it was lost after its last unit
                    return
                if attempts == 1:
                    raise
                await self._encode(item, list(missing.values()), deliver, caller, attempts - 1)

        owners = _spread(item, self.pool.ready())
        shares: dict[_Encoder, list[Unit]] = {}
        for unit in units:
            shares.setdefault(owners[unit], []).append(unit)
        await gather_or_cancel(pull(encoder, share) for encoder, share in shares.items())

    async def _call(
        self,
        encoder: _Encoder,
        place: str,
        media: Media,
        data: bytes,
        ask: Callable[[Any, Fingerprint, Media], Awaitable[_Result]],
        caller: Caller,
    ) -> _Result:
        """Names the file by its digest, and sends its bytes only if the encoder lacks them."""
        named, key = by_digest(media), _file_key(media, caller)
        missing = features.ENCODER.missing_from(_description(encoder).features)
        features.ENCODER.require_supported(named, missing)
        crashes = self._quarantine.get(key, time.monotonic())
        if crashes.losses >= _MAX_LOSSES:
            raise ChiasmError(
                f"{place}: {crashes.losses} encoders in a row were lost while they worked on this file. It may be the "
                f"cause, and is refused for {QUARANTINE_SECONDS // 60} minutes.",
                param=place,
                code=TOO_MANY_TRIES,
            )
        fingerprint = await self._fingerprints.comparable_to(_description(encoder).fingerprint)
        was_connected = encoder.is_connected
        encoder.in_flight += 1
        try:
            try:
                return await ask(encoder.stub, fingerprint, named)
            except grpc.RpcError as status:
                if not isinstance(error_from_status(status), NotFoundError):
                    raise
            if is_large(data) and can_upload(missing):
                async with uploaded(encoder.stub, data, caller.origin.cache_salt):
                    return await ask(encoder.stub, fingerprint, named)
            named.data = data
            return await ask(encoder.stub, fingerprint, named)
        except grpc.RpcError as status:
            error = error_from_status(status, "encoder")
        finally:
            encoder.in_flight -= 1
        if isinstance(error, NotFoundError):  # it was restarted after the upload
            raise UnavailableError(str(error))
        if error.code == UNREACHABLE or isinstance(error, MismatchError):
            self.pool.set_problem(encoder, error)
        if error.code == UNREACHABLE:
            if was_connected and not encoder.is_silent:
                self._quarantine.put(key, Crashes(crashes.losses + 1), time.monotonic())
            raise UnavailableError(str(error))  # with that code, the gateway would take this decoder for lost
        if isinstance(error, InvalidRequestError) and error.code != features.UNSUPPORTED:
            raise InvalidRequestError(f"{place}: {error}", param=place, code=f"invalid_{kind_of(media)}")
        raise error


def _description(encoder: _Encoder) -> wire.EncoderDescribeResponse:
    return encoder.report or wire.EncoderDescribeResponse()


def _row_bytes(encoder: _Encoder) -> int:
    description = _description(encoder)
    return description.hidden_size * (4 if description.dtype == "float32" else 2)


def _file_key(media: Media, caller: Caller) -> tuple[str, str]:
    return caller.origin.cache_salt, media.digest


def _spread(item: Item, encoders: list[_Encoder]) -> dict[Unit, _Encoder]:
    """Even shares by rendezvous hash. All units count, wanted or not, so that a repeat finds each cache."""
    most = -(-len(item.slots) // len(encoders))
    given: Counter[_Encoder] = Counter()
    owners = {}
    for unit in item.slots:
        owners[unit] = next(
            each for each in by_affinity(_key(unit.digest, unit.number), encoders) if given[each] < most
        )
        given[owners[unit]] += 1
    return owners


def _key(digest: str, number: int) -> bytes:
    return f"{digest}/{number}".encode()
