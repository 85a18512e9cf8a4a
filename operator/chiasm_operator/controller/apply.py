"""Makes the cluster match one model's plan, with no call for what matches already."""

import logging
import time
from collections.abc import Callable
from datetime import datetime
from typing import NamedTuple

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube, KubeError
from chiasm.cluster.objects import key_of
from chiasm.cluster.status import Status
from chiasm.documents import Json, short_digest
from chiasm_operator import metrics
from chiasm_operator.controller import drift
from chiasm_operator.controller.cache import Store
from chiasm_operator.plan.manifests import CHILD_KINDS
from chiasm_operator.plan.planner import Plan
from chiasm_operator.plan.rollout import Event

log = logging.getLogger(__name__)

_APPLIED = "chiasm.dev/applied"  # a digest of the manifest, which shows a field that is no longer wanted
_LONGEST_EVENT = 1024
_NOT_FOUND, _CONFLICT = 404, 409
_REFUSALS = {400, 403, 413, 422, 500}  # 500 is the answer to an unknown field, and to a webhook that fails
_REFUSAL_SECONDS = 5  # its words may differ each time, and every change of status brings another pass


class _Refusal(NamedTuple):
    message: str
    until: float


class Writer:
    def __init__(self, kube: Kube, store: Store, require_lease: Callable[[], None]) -> None:
        self._kube = kube
        self._store = store
        self._require_lease = require_lease
        # What the last apply of each child gave, for values that the server or a webhook rewrites, such as 1000m.
        self._settled: dict[tuple[str, str], str] = {}
        self._refused: dict[str, _Refusal] = {}  # by the manifest's digest

    async def write_status(self, resource: Json, status: Status) -> None:
        """Fails with a conflict if the resource has changed since it was read."""
        if (wanted := status.to_json()) != resource.get("status"):
            body = resource | {"metadata": _identity(resource), "status": wanted}
            path = objects.MODEL_DEPLOYMENT.path(*key_of(resource), "status")
            self._store.put(objects.MODEL_DEPLOYMENT, await self._write("PUT", path, body))

    async def write_children(self, plan: Plan, live: list[Json]) -> dict[str, str]:
        """Returns the API server's refusals, by revision. One holds up no other child."""
        known = {_name(child): child for child in live}
        refusals: dict[str, str] = {}
        self._refused = {digest: each for digest, each in self._refused.items() if each.until > time.monotonic()}
        for child in plan.children:
            if message := await self._offer(child, known.pop(_name(child), None)):
                refusals.setdefault(objects.label(child, objects.REVISION_LABEL), message)
        for name in known.keys() - set(map(_name, plan.spared)):
            await self._delete(known[name])
        return refusals

    async def post(self, resource: Json, event: Event, now: datetime) -> None:
        metrics.EVENTS.labels(event.reason).inc()
        log.log(logging.WARNING if event.is_warning else logging.INFO, "%s: %s", key_of(resource), event.message)
        subject = {"apiVersion": resource["apiVersion"], "kind": resource["kind"], **_identity(resource)}
        body = {
            "metadata": {"generateName": f"{subject['name'][:50].rstrip('-.')}-"},
            "involvedObject": subject,
            "type": "Warning" if event.is_warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_LONGEST_EVENT],
            "source": {"component": "chiasm-operator"},
            "count": 1,
            **dict.fromkeys(["firstTimestamp", "lastTimestamp"], now.strftime("%Y-%m-%dT%H:%M:%SZ")),
        }
        try:
            await self._write("POST", objects.EVENT.path(subject["namespace"]), body)
        except KubeError as error:
            log.warning("%s: That event is lost: %s", key_of(resource), error)

    async def _offer(self, child: Json, live: Json | None) -> str | None:
        """Returns why it is refused. An outage is no refusal, and is raised."""
        if (digest := short_digest(child)) not in self._refused:
            try:
                await self._apply(child, digest, live)
                return None
            except KubeError as error:
                if error.status not in _REFUSALS or "etcdserver" in str(error):
                    raise
                message = "The {} {} is refused: {}".format(*_name(child), error)
                self._refused[digest] = _Refusal(message, time.monotonic() + _REFUSAL_SECONDS)
        return self._refused[digest].message

    async def _apply(self, child: Json, digest: str, live: Json | None) -> None:
        kind = CHILD_KINDS[child["kind"]]
        child = child | {"metadata": child["metadata"] | {"annotations": {_APPLIED: digest}}}
        if live and self._is_in_place(child, live):
            return
        path = kind.path(*key_of(child))
        if live is None or _is_tampered(live):
            current = await self._kube.get(kind, key_of(child))
            if current and live is None and not _may_adopt(current, child):
                raise KubeError("another object has that name.", 403)
            if current and kind is objects.CONTROLLER_REVISION:  # only its labels were lost
                child["data"] = current["data"]
            if current and _is_tampered(current):
                fields = drift.take_over(current["metadata"]["managedFields"], objects.MANAGER)
                await self._write("PATCH", path, {"metadata": _identity(current) | {"managedFields": fields}})
        elif child["kind"] == objects.DEPLOYMENT.name:  # the count may be an autoscaler's, read a moment ago
            child["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"]
        applied = await self._write("APPLY", path, child)
        self._settled[_name(child)] = _state(digest, applied)
        self._store.put(kind, applied)

    def _is_in_place(self, child: Json, live: Json) -> bool:
        if _is_tampered(live) or not drift.contains(live["metadata"], child["metadata"]):
            return False
        digest = child["metadata"]["annotations"][_APPLIED]
        return drift.contains(live, child) or self._settled.get(_name(child)) == _state(digest, live)

    async def _delete(self, child: Json) -> None:
        kind = CHILD_KINDS[child["kind"]]
        if objects.is_leaving(child):
            return
        options = {"preconditions": {"uid": child["metadata"]["uid"]}, "propagationPolicy": "Background"}
        try:
            await self._write("DELETE", kind.path(*key_of(child)), options)
        except KubeError as error:
            if error.status not in (_NOT_FOUND, _CONFLICT):
                raise
        self._store.drop(kind, child)
        self._settled.pop(_name(child), None)

    async def _write(self, method: str, path: str, body: Json) -> Json:
        self._require_lease()
        return await self._kube.call(method, path, body)


def is_child_of(child: Json, resource: Json) -> bool:
    """One that has lost its owner is taken back. An earlier resource's is left to the garbage collector.

    Labels prove nothing, as `kubectl expose` copies them.
    """
    owners = [owner["uid"] for owner in child["metadata"].get("ownerReferences", [])]
    return resource["metadata"]["uid"] in owners or (
        not owners and _APPLIED in child["metadata"].get("annotations", {})
    )


def _may_adopt(current: Json, child: Json) -> bool:
    """It may have lost its labels, and so have dropped out of the watch."""
    owners = [owner["uid"] for owner in current["metadata"].get("ownerReferences", [])]
    if owners:
        return child["metadata"]["ownerReferences"][0]["uid"] in owners
    return objects.label(current, objects.MODEL_LABEL) == objects.label(child, objects.MODEL_LABEL)


def _is_tampered(live: Json) -> bool:
    entries = live["metadata"].get("managedFields", [])
    return any(entry["manager"] != objects.MANAGER and drift.foreign_fields(entry) for entry in entries)


def _name(child: Json) -> tuple[str, str]:
    return child["kind"], child["metadata"]["name"]


def _identity(item: Json) -> Json:
    return {name: item["metadata"][name] for name in ("namespace", "name", "uid", "resourceVersion")}


def _state(digest: str, live: Json) -> str:
    return short_digest([digest, live.get("spec"), live.get("revision")])
