"""Which models there are, and which decoders serve each."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from chiasm.errors import InvalidRequestError, NotFoundError, UnavailableError
from chiasm.http_client import REVISION_HEADER
from chiasm.net import features
from chiasm.net.replica_pool import PROBE_TIMEOUT, Peer, PeerPool
from chiasm.v1 import decoder_pb2 as wire
from chiasm.v1.decoder_pb2_grpc import DecoderStub

_NAMES_SHOWN = 20


class Report(NamedTuple):
    description: wire.DecoderDescribeResponse
    load: wire.DecoderLoadResponse
    missing_features: frozenset[str]  # this release's, which the decoder's lacks


Decoder: TypeAlias = Peer[Any, Report]


@dataclass(frozen=True)
class Model:
    name: str  # the first of its served names
    max_model_len: int
    media_limits: Mapping[str, int]
    revision: str = ""  # if the request asked for one


class Directory(ABC):
    def __init__(self, pool: PeerPool[Any, Report]) -> None:
        self.pool = pool
        self.held: Counter[str] = Counter()  # requests that wait for a decoder, by model

    @abstractmethod
    def following(self) -> AbstractAsyncContextManager[object]:
        """The directory is kept current inside it."""

    @abstractmethod
    def models(self) -> Mapping[str, Model]:
        """By every served name."""

    @abstractmethod
    def find(self, name: str | None, revision: str) -> Model: ...

    @abstractmethod
    async def decoders(self, model: Model, has_media: bool) -> list[Decoder]:
        """At least one that can take a request now."""

    @abstractmethod
    def revision_of(self, decoder: Decoder) -> Hashable:
        """Equal for decoders that may go on with each other's answers."""

    @abstractmethod
    def require_healthy(self) -> None: ...


class ListedDecoders(Directory):
    """The decoders at some addresses, each of which says what it serves."""

    def __init__(self, addresses: list[str], tls_dir: str | None = None) -> None:
        super().__init__(PeerPool("decoder", addresses, DecoderStub, probe, tls_dir))

    def following(self) -> AbstractAsyncContextManager[object]:
        return self.pool

    def models(self) -> dict[str, Model]:
        """A model stays listed while its decoder restarts."""
        return {
            name: Model(each.served_names[0], each.max_model_len, each.media_limits)
            for each in (peer.report.description for peer in self.pool.peers if peer.report)
            for name in each.served_names
        }

    def find(self, name: str | None, revision: str) -> Model:
        if revision:
            raise InvalidRequestError(f"{REVISION_HEADER} applies only to a gateway in a cluster.")
        if name not in (models := self.models()):
            self.pool.ready()  # or the name may be right, and its decoder still loading
        return choose_model(models, name)

    async def decoders(self, model: Model, has_media: bool) -> list[Decoder]:
        if ready := serving(model, self.pool.ready()):
            return ready
        raise UnavailableError(f"No decoder of {model.name} is ready.")

    def revision_of(self, decoder: Decoder) -> Hashable:
        return decoder.report and decoder.report.description.system_fingerprint

    def require_healthy(self) -> None:
        problems = [peer.report.load.encoder_problem for peer in self.pool.ready() if peer.report]
        if all(problems):
            raise UnavailableError(problems[0])


def choose_model(models: Mapping[str, Model], name: str | None) -> Model:
    """The name may be left out if there is only one model."""
    if name is not None and name in models:
        return models[name]
    if name is None and len({model.name for model in models.values()}) == 1:
        return next(iter(models.values()))
    served = ", ".join([*list(models)[:_NAMES_SHOWN], *["..."] * (len(models) > _NAMES_SHOWN)]) or "none"
    if name is None:
        raise InvalidRequestError(f"model is required. Served: {served}.", param="model")
    problem = f"The model {name[:200]!r} is not served here. Served: {served}."
    raise NotFoundError(problem, param="model", code="model_not_found")


def serving(model: Model, decoders: list[Decoder]) -> list[Decoder]:
    return [
        each
        for each in decoders
        if each.report and not each.problem and model.name in each.report.description.served_names
    ]


async def probe(stub: Any) -> Report:
    description = await stub.Describe(wire.DecoderDescribeRequest(), timeout=PROBE_TIMEOUT)
    load = await stub.Load(wire.DecoderLoadRequest(), timeout=PROBE_TIMEOUT)
    return Report(description, load, features.DECODER.missing_from(description.features))
