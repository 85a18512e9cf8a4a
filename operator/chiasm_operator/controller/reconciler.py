"""Observes, plans and writes, whenever anything about a model changes. Each model has a loop of its own."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from pydantic import ValidationError

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube, KubeError
from chiasm.cluster.objects import Key, key_of
from chiasm.cluster.status import Role, Status
from chiasm.documents import Json, first_problem
from chiasm.settings import OperatorSettings
from chiasm_operator import metrics
from chiasm_operator.api.spec import Spec
from chiasm_operator.autoscaling.poller import LoadWatch
from chiasm_operator.controller.apply import Writer, is_child_of
from chiasm_operator.controller.cache import Store, model_key
from chiasm_operator.controller.claims import Fleet
from chiasm_operator.controller.task_runner import Runner
from chiasm_operator.plan.conditions import set_condition
from chiasm_operator.plan.manifests import CHILD_KINDS
from chiasm_operator.plan.observed import Observed
from chiasm_operator.plan.planner import plan
from chiasm_operator.plan.pod_diagnosis import Cause
from chiasm_operator.plan.rollout import Event

log = logging.getLogger(__name__)

_CONCURRENT_PASSES = 16
_FIRST_RETRY, _LONGEST_RETRY = 0.1, 30


class Reconciler:
    def __init__(self, kube: Kube, settings: OperatorSettings, require_lease: Callable[[], None]) -> None:
        self.kube = kube
        self.settings = settings
        self.require_lease = require_lease
        self.store = Store(self.wake)
        self.fleet = Fleet(settings.max_rollouts)
        self.passes = asyncio.Semaphore(_CONCURRENT_PASSES)
        self._loops: dict[Key, _Loop] = {}
        self._is_running = False

    async def start(self) -> None:
        """Nothing is planned until every object, and so every claim, is known."""
        await self.store.resync(self.kube, self.settings.namespace)
        for model in self.store.models():
            [resource] = self.store.of(model, objects.MODEL_DEPLOYMENT)
            with suppress(ValidationError):  # its own loop reports that
                self.fleet.note(key_of(resource), Status.model_validate(resource.get("status", {})))
        self._is_running = True
        for model in self.store.models():
            self.wake(model)

    async def stop(self) -> None:
        self._is_running = False
        tasks = [loop.task for loop in self._loops.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def wake(self, model: Key) -> None:
        if self._is_running and model not in self._loops and self.store.of(model, objects.MODEL_DEPLOYMENT):
            self._loops[model] = _Loop(self, model, lambda: self._loops.pop(model))
        if model in self._loops:
            self._loops[model].changed.set()

    def note_demand(self, resource: Key, revision: str, role: Role) -> None:
        if loop := self._loops.get(model_key(resource)):
            loop.note_demand(revision, role)

    def claim(self, resource: Key, status: Status) -> None:
        for other in self.fleet.note(resource, status):
            if other != resource:
                self.wake(model_key(other))


class _Loop:
    """What it keeps between passes is only a cache or a hint. All that must last is in the cluster."""

    def __init__(self, shared: Reconciler, model: Key, on_end: Callable[[], object]) -> None:
        self.changed = asyncio.Event()
        self._shared = shared
        self._model = model
        self._writer = Writer(shared.kube, shared.store, shared.require_lease)
        self._runner = Runner(shared.kube, shared.settings, self.changed.set)
        self._loads = LoadWatch(self.changed.set, shared.settings.tls_dir)
        self._demand: dict[tuple[str, Role], datetime] = {}
        self._refusals: dict[str, str] = {}
        self._retry = _FIRST_RETRY
        self.task = asyncio.create_task(self._run(on_end))

    def note_demand(self, revision: str, role: Role) -> None:
        for each in ("decoder", role):
            self._demand[revision, each] = _now()
        self.changed.set()

    async def _run(self, on_end: Callable[[], object]) -> None:
        store, resource = self._shared.store, None
        try:
            while True:
                async with self._shared.passes:
                    self.changed.clear()
                    if not (found := store.of(self._model, objects.MODEL_DEPLOYMENT)):
                        break
                    delay = await self._try_pass(resource := found[0])
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self.changed.wait()
        finally:
            on_end()
            self._runner.want([])
            self._loads.stop()
        if resource:
            self._shared.claim(key_of(resource), Status())

    async def _try_pass(self, resource: Json) -> float | None:
        """Returns how soon another is due, even with no change."""
        outcome = "error"
        try:
            with metrics.RECONCILE_SECONDS.time():
                delay = None if objects.is_leaving(resource) else await self._pass(resource)
            outcome = "ok"
            if not self._refusals:
                self._retry = _FIRST_RETRY
                return delay
        except KubeError as error:
            if error.status in (404, 409):  # the watch is about to bring the news
                outcome = "stale"
            else:
                log.warning("%s: %s", key_of(resource), error)
        except Exception:
            log.exception("%s cannot be reconciled", key_of(resource))
        finally:
            metrics.RECONCILES.labels(outcome).inc()
        self._retry = min(2 * self._retry, _LONGEST_RETRY)
        return self._retry

    async def _pass(self, resource: Json) -> float | None:
        status = Status.model_validate(resource.get("status", {}))
        try:
            spec = Spec.model_validate(resource["spec"])
        except ValidationError as error:
            await self._refuse_spec(resource, status, first_problem(error))
            return None
        seen = self._observe(resource, spec, status)
        planned = plan(seen)
        self._shared.claim(key_of(resource), planned.status)
        await self._writer.write_status(resource, planned.status)
        self._runner.want(planned.errands)
        self._loads.follow(seen, planned.status)
        for event in planned.events:
            await self._writer.post(resource, event, seen.now)
        self._refusals = await self._writer.write_children(planned, seen.children)
        if self._refusals != seen.refusals:
            self.changed.set()
        return planned.recheck_seconds

    def _observe(self, resource: Json, spec: Spec, status: Status) -> Observed:
        shared, key = self._shared, key_of(resource)
        revisions = {revision.name for revision in status.revisions}
        self._demand = {subject: moment for subject, moment in self._demand.items() if subject[0] in revisions}
        return Observed(
            settings=shared.settings,
            now=_now(),
            resource=resource,
            spec=spec,
            status=status,
            children=[
                each for each in shared.store.of(self._model, *CHILD_KINDS.values()) if is_child_of(each, resource)
            ],
            pods=shared.store.of(self._model, objects.POD),
            taken_names=shared.fleet.taken(key, spec.served_names or [key.name]),
            may_roll=shared.fleet.may_roll(key),
            moves=self._loads.moves,
            demand=self._demand,
            outcomes=self._runner.outcomes,
            refusals=self._refusals,
        )

    async def _refuse_spec(self, resource: Json, status: Status, problem: str) -> None:
        """As when the CRD is newer than the operator. What runs is left as it is."""
        cause = Cause("InvalidSpec", f"The operator cannot read spec.{problem}")
        status.observed_generation, status.rolling = resource["metadata"]["generation"], False
        is_news = set_condition(status, "UpToDate", False, cause, _now())
        if not status.active:
            set_condition(status, "Ready", False, cause, _now())
        self._shared.claim(key_of(resource), status)
        await self._writer.write_status(resource, status)
        if is_news:
            await self._writer.post(resource, Event(*cause, is_warning=True), _now())


def _now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
