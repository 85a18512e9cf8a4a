"""From what is observed of one model to what should be. It is pure: the reconciler carries the plan out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from chiasm.cluster import objects
from chiasm.cluster.status import ROLES, Replicas, Revision, Role, Status
from chiasm.documents import Json
from chiasm_operator.plan.conditions import set_conditions
from chiasm_operator.plan.manifests import Manifests
from chiasm_operator.plan.observed import Observed
from chiasm_operator.plan.pod_template import PORTS, draw_templates
from chiasm_operator.plan.replicas import is_external, may_sleep, wanted_replicas
from chiasm_operator.plan.rollout import CHECKING, HELD, QUEUED, RECORDING, STARTING, Event, Rollout
from chiasm_operator.plan.tasks import Errand

_HANDOVER_SECONDS = 3  # for gateways and Services to turn to the new revision before the old one's pods are stopped
_TRIAL_SECONDS = 900  # how long a held revision keeps its pods, and so its GPUs, after it was last woken
_RECHECK_SECONDS = 10


@dataclass
class Plan:
    """The status is written first, so children are only ever made for what it records. Any other child is deleted."""

    status: Status
    children: list[Json] = field(default_factory=list)  # to apply
    spared: list[Json] = field(default_factory=list)  # to leave as they are
    errands: list[Errand] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    recheck_seconds: float | None = None  # if the passing of time alone may change the plan


def plan(seen: Observed) -> Plan:
    status = seen.status.model_copy(deep=True)
    status.observed_generation = seen.resource["metadata"]["generation"]
    wanted, rollout = wanted_replicas(seen), Rollout(seen, status)
    progress = rollout.advance(wanted)
    active, candidate, is_replaced = status.active, status.candidate, rollout.replaces_active
    if candidate and candidate.phase == RECORDING:
        wanted = {role: count if is_external(seen.spec, role) else max(1, count) for role, count in wanted.items()}

    manifests = Manifests(seen.resource, seen.names)
    result = Plan(status, errands=rollout.errands, events=rollout.events)
    result.children += [
        manifests.frozen_result(revision, *each)
        for revision, results in rollout.new_results
        for each in results.items()
    ]
    if seen.settings.network_policies and status.revisions:
        result.children.append(manifests.network_policy(seen.settings.own_namespace))
    if active:
        is_returning = active.holds_requests and wanted["decoder"] > 0 and not seen.can_answer(active)
        active.holds_requests = is_replaced or is_returning or any(may_sleep(seen.spec, role) for role in active.roles)
        _add_revision(result, seen, active, {} if is_replaced else wanted)
        result.children += [manifests.stable_service(active, role) for role in ROLES[: 1 + bool(active.takes_media)]]
    if candidate:
        candidate.holds_requests = candidate.phase == HELD
        is_blocked = is_replaced and active is not None and bool(seen.pods_of(active)) and not seen.pods_of(candidate)
        _add_revision(result, seen, candidate, {} if is_blocked else _candidate_replicas(seen, candidate, wanted))
    result.spared += [child for revision in status.draining for child in _still_draining(seen, revision)]

    status.decoder, status.encoder = (_report(seen, active, role, wanted[role]) for role in ROLES)
    result.events += [*_scaling_events(seen.status, status), *set_conditions(seen, status, progress, is_replaced)]
    result.recheck_seconds = 1 if status.draining else _RECHECK_SECONDS if candidate else None
    return result


def _add_revision(result: Plan, seen: Observed, revision: Revision, replicas: Mapping[Role, int]) -> None:
    """With no `replicas` it gets no Deployments."""
    manifests, templates = Manifests(seen.resource, seen.names), _templates(seen, revision)
    surges = seen.spec.rollout.strategy == "Surge"
    result.spared += seen.records(revision)
    if templates:
        result.children.append(manifests.frozen_templates(revision, templates))
    for role in revision.roles:
        if role in replicas and role in templates:
            result.children += manifests.workload(revision, role, templates[role], replicas[role], surges=surges)


def _templates(seen: Observed, revision: Revision) -> dict[Role, Json]:
    for frozen in seen.children_of(revision, objects.CONTROLLER_REVISION):
        if "templates" in frozen["data"]:
            return dict(frozen["data"]["templates"])
    # The revision is new, or its record was deleted. Pods that run are never drawn again.
    is_current = revision.spec_digest == seen.spec_digest
    templates = draw_templates(seen.spec, revision, seen.names, seen.settings) if is_current else {}
    live = {role: seen.children_of(revision, objects.DEPLOYMENT, role) for role in ROLES}
    return templates | {role: found[0]["spec"]["template"] for role, found in live.items() if found}


def _candidate_replicas(seen: Observed, candidate: Revision, wanted: Mapping[Role, int]) -> dict[Role, int]:
    if candidate.phase in (STARTING, CHECKING):
        return {role: max(1, count) for role, count in wanted.items()}
    if candidate.phase in (QUEUED, RECORDING):  # pods of an earlier attempt stay, if there is room
        return seen.live_replicas(candidate) if seen.spec.rollout.strategy == "Surge" else {}
    woken = max(candidate.since, seen.demand.get((candidate.name, "decoder"), candidate.since))
    return dict.fromkeys(ROLES, int(seen.seconds_since(woken) < _TRIAL_SECONDS)) if candidate.phase == HELD else {}


def _still_draining(seen: Observed, revision: Revision) -> list[Json]:
    """Decoders go first, because the requests that they are finishing may need the encoders."""
    children = seen.children_of(revision)
    if seen.seconds_since(revision.since) < _HANDOVER_SECONDS:
        return children
    decoders = seen.children_of(revision, objects.DEPLOYMENT, "decoder")
    return [child for child in children if child not in decoders] if seen.pods_of(revision, "decoder") else []


def _report(seen: Observed, active: Revision | None, role: Role, desired: int) -> Replicas:
    replicas = Replicas(requested=seen.spec.of(role).replicas)
    if active and (role == "decoder" or active.takes_media):
        replicas.address = f"{seen.names.child(role)}.{seen.resource['metadata']['namespace']}:{PORTS[role]}"
    if active and role in active.roles:
        if is_external(seen.spec, role) and seen.live_replicas(active).get(role, desired) != desired:
            replicas.requested = seen.status.of(role).requested  # the edit stands until the Deployment has it
        replicas.desired, replicas.ready = desired, seen.ready(active, role)
        replicas.replicas = sum(not objects.is_leaving(pod) for pod in seen.pods_of(active, role))
        replicas.deployment = seen.names.child(active.name, role)
        replicas.selector = ",".join(map("=".join, seen.names.selector(active.name, role).items()))
    return replicas


def _scaling_events(before: Status, after: Status) -> Iterator[Event]:
    for role in ROLES:
        old, new = before.of(role), after.of(role)
        if old.deployment and new.deployment and old.desired != new.desired:
            yield Event("Scaled", f"The {role}s go from {old.desired} to {new.desired}.")
