"""The conditions of the status, and the events that mark their changes."""

from collections.abc import Iterator
from datetime import datetime

from chiasm.cluster.status import Condition, Revision, Status
from chiasm_operator.plan.observed import Observed
from chiasm_operator.plan.pod_diagnosis import Cause
from chiasm_operator.plan.replicas import may_sleep
from chiasm_operator.plan.rollout import CHECKING, CURRENT, QUEUED, RECORDING, STARTING, Event

_READY = {"Serving", "Asleep", "Waking"}
_UNREMARKABLE = {
    *_READY,
    CURRENT,
    QUEUED,
    RECORDING,
    STARTING,
    CHECKING,
    "LookingUp",
    "Stopped",
    "Replacing",
    "AsExpected",
}


def set_conditions(seen: Observed, status: Status, progress: Cause, is_replaced: bool) -> Iterator[Event]:
    active = status.active
    problem = seen.problem(active) if active else None
    if not problem and "" in seen.refusals:
        problem = Cause("Rejected", seen.refusals[""])
    readiness = _readiness(seen, status, active, is_replaced) if active else progress
    causes = {
        "Ready": (readiness.reason in _READY, readiness),
        "UpToDate": (progress.reason == CURRENT, progress),
        "Degraded": (problem is not None, problem or Cause("AsExpected", "No pod of the active revision is failing.")),
    }
    changed = [cause for kind, (holds, cause) in causes.items() if set_condition(status, kind, holds, cause, seen.now)]
    for cause in dict.fromkeys(changed):
        if cause.reason not in (CURRENT, "AsExpected"):
            yield Event(*cause, is_warning=cause.reason not in _UNREMARKABLE)


def set_condition(status: Status, kind: str, holds: bool, cause: Cause, now: datetime) -> bool:
    """Whether its reason has changed."""
    last = status.condition(kind)
    condition = Condition(
        type=kind,
        status=str(holds),
        reason=cause.reason,
        message=cause.message,
        observed_generation=status.observed_generation,
        last_transition_time=last.last_transition_time if last and last.status == str(holds) else now,
    )
    status.conditions = [condition if each is last else each for each in status.conditions] + [condition] * (not last)
    return last is None or last.reason != cause.reason


def _readiness(seen: Observed, status: Status, active: Revision, is_replaced: bool) -> Cause:
    if is_replaced:
        return Cause("Replacing", f"Revision {active.name} has stopped, to make room for the candidate.")
    if not status.decoder.desired and may_sleep(seen.spec, "decoder"):
        return Cause("Asleep", "There is no pod. Requests wait until there is one.")
    if not status.decoder.desired:
        return Cause("Stopped", "decoder.replicas is 0.")
    if not (missing := [role for role in active.roles if status.of(role).desired and not status.of(role).ready]):
        return Cause("Serving", f"Revision {active.name} serves {', '.join(active.served_names)}.")
    is_waking = any(may_sleep(seen.spec, role) for role in ("decoder", missing[0]))
    return seen.problem(active) or Cause("Waking" if is_waking else STARTING, f"No {missing[0]} is ready yet.")
