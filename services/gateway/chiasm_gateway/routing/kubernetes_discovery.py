"""The directory of a cluster: ModelDeployments say which revision serves a name, and pods say where it runs.

Requests are routed from memory alone, so they go on while the API server or the operator is down.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Hashable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from pydantic import ValidationError

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube
from chiasm.cluster.objects import Key
from chiasm.cluster.status import Revision, Status
from chiasm.documents import Json
from chiasm.errors import NotFoundError, UnavailableError
from chiasm.net.replica_pool import PeerPool
from chiasm.settings import DECODER_PORT, GatewaySettings
from chiasm.v1.decoder_pb2_grpc import DecoderStub
from chiasm_gateway.routing.activator import Demand
from chiasm_gateway.routing.discovery import Decoder, Directory, Model, choose_model, probe, serving

log = logging.getLogger(__name__)

_PROBE_INTERVAL = 2  # pods report their own failures sooner
_HOLD_POLL = 0.05


class _Route(NamedTuple):
    resource: Key
    status: Status
    revision: Revision


class ClusterDirectory(Directory):
    def __init__(self, settings: GatewaySettings) -> None:
        super().__init__(PeerPool("decoder", [], DecoderStub, probe, settings.tls_dir, _PROBE_INTERVAL))
        self._settings = settings
        self._demand = Demand(settings.operator_address)
        self._statuses: dict[Key, Status] = {}
        self._pods: dict[Key, tuple[str, str, str]] = {}  # of ready decoders: namespace, revision and address
        self._addresses: dict[tuple[str, str], list[str]] = {}  # by namespace and revision
        self._revisions: dict[str, tuple[str, str]] = {}  # the same, by address
        self._by_name: dict[str, _Route] = {}
        self._by_revision: dict[str, _Route] = {}
        self._models: dict[str, Model] = {}

    @asynccontextmanager
    async def following(self) -> AsyncIterator[None]:
        namespace, decoders = self._settings.namespace, f"{objects.MANAGED},{objects.ROLE_LABEL}=decoder"
        async with (
            Kube.connect() as kube,
            self.pool,
            self._demand,
            kube.following(objects.POD, namespace, decoders, self.see_pods),
            kube.following(objects.MODEL_DEPLOYMENT, namespace, "", self.see_resources),
        ):
            yield

    def see_pods(self, changes: Mapping[Key, Json | None]) -> None:
        for key, pod in changes.items():
            self._pods.pop(key, None)
            if pod and (address := objects.ready_address(pod, DECODER_PORT)):
                self._pods[key] = key.namespace, objects.label(pod, objects.REVISION_LABEL), address
        self._addresses = {}
        for namespace, revision, address in self._pods.values():
            self._addresses.setdefault((namespace, revision), []).append(address)
        self._revisions = {address: (namespace, revision) for namespace, revision, address in self._pods.values()}
        self.pool.use(set(self._revisions))

    def see_resources(self, changes: Mapping[Key, Json | None]) -> None:
        for key, resource in changes.items():
            if resource is None:
                self._statuses.pop(key, None)
                continue
            try:
                self._statuses[key] = Status.model_validate(resource.get("status", {}))
            except ValidationError as error:
                log.warning("Keeping the last status of %s, as the new one cannot be read: %s", key, error)
        routes = [
            _Route(key, status, revision)
            for key, status in self._statuses.items()
            for revision in filter(None, [status.candidate, status.active])
        ]
        self._by_revision = {route.revision.name: route for route in routes}
        self._by_name = {
            name: route
            for route in routes
            if route.revision is (route.status.active or route.status.candidate)
            for name in route.revision.served_names
        }
        self._models = {
            name: _describe(route)
            for name, route in sorted(self._by_name.items())
            if route.status.active and route.revision.description
        }

    def models(self) -> dict[str, Model]:
        return self._models

    def find(self, name: str | None, revision: str) -> Model:
        if revision:
            route = self._by_revision.get(revision)
            if not route or name not in (None, *route.revision.served_names):
                problem = f"The model has no active or candidate revision {revision[:64]!r}."
                raise NotFoundError(problem, code="revision_not_found")
            return replace(_describe(route), revision=revision)
        if name in self._by_name and name not in self._models:
            raise _not_ready(self._by_name[name])
        return choose_model(self._models, name)

    async def decoders(self, model: Model, has_media: bool) -> list[Decoder]:
        if ready := self._ready(model, has_media):
            return ready
        if self.held[model.name] >= self._settings.max_held_requests:
            raise UnavailableError(f"{model.name} is waking, and {self.held[model.name]} requests wait for it already.")
        self.held[model.name] += 1
        try:
            deadline = time.monotonic() + self._settings.hold_timeout
            while time.monotonic() < deadline:
                await asyncio.sleep(_HOLD_POLL)
                if ready := self._ready(model, has_media):
                    return ready
            raise UnavailableError(f"{model.name} did not wake within {self._settings.hold_timeout:g} seconds.")
        finally:
            self.held[model.name] -= 1

    def revision_of(self, decoder: Decoder) -> Hashable:
        return self._revisions[decoder.address]

    def require_healthy(self) -> None:
        """One broken model must not take the gateway away from the others."""

    def _ready(self, model: Model, has_media: bool) -> list[Decoder]:
        """Empty if waiting may help, in which case the operator is told."""
        route = self._by_revision.get(model.revision) if model.revision else self._by_name.get(model.name)
        if route is None:
            raise UnavailableError(f"{model.name} was removed during the request.")
        is_active = route.revision is route.status.active
        if not is_active and not model.revision:
            raise _not_ready(route)
        known = self.pool.at(self._addresses.get((route.resource.namespace, route.revision.name), []))
        ready = usable = serving(model, known)
        if has_media:
            # An encoder that is being scaled away still answers probes for a while.
            are_gone = is_active and route.revision.has_own_encoders and not route.status.encoder.desired
            usable = [each for each in ready if each.report and not each.report.load.encoder_problem and not are_gone]
        if usable:
            return usable
        if route.revision.holds_requests:
            self._demand.tell(route.resource, route.revision.name, "encoder" if has_media else "decoder")
        elif not ready and all(each.report or each.problem for each in known):
            raise _not_ready(route)
        else:
            return ready  # which say themselves what is wrong with the encoders
        return []


def _describe(route: _Route) -> Model:
    if (description := route.revision.description) is None:
        raise _not_ready(route)
    return Model(route.revision.served_names[0], description.max_model_len, description.media_limits)


def _not_ready(route: _Route) -> UnavailableError:
    """Only the reason: the message may describe the cluster, which is no business of the API's clients."""
    condition = route.status.condition("Ready" if route.revision is route.status.active else "UpToDate")
    reason = f" ({condition.reason})" if condition and condition.status == "False" else ""
    return UnavailableError(f"No decoder of {route.revision.served_names[0]} is ready{reason}.")
