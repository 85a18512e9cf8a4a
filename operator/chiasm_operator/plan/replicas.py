"""How many pods each role of a model should have."""

from chiasm.cluster.status import Role
from chiasm_operator.api.spec import Autoscaling, Spec
from chiasm_operator.plan.observed import Observed

_DEMAND_SECONDS = 5  # a gateway repeats itself each second


def is_external(spec: Spec, role: Role) -> bool:
    return (scaling := spec.of(role).autoscaling) is not None and scaling.mode == "external"


def may_sleep(spec: Spec, role: Role) -> bool:
    return (scaling := spec.of(role).autoscaling) is not None and (scaling.min == 0 or scaling.mode == "external")


def wanted_replicas(seen: Observed) -> dict[Role, int]:
    decoders = _wanted(seen, "decoder")
    return {
        "decoder": decoders,
        "encoder": _wanted(seen, "encoder") if decoders or is_external(seen.spec, "encoder") else 0,
    }


def _wanted(seen: Observed, role: Role) -> int:
    own, last, active = seen.spec.of(role), seen.status.of(role), seen.status.active
    scaling: Autoscaling | None = own.autoscaling
    if scaling is None:
        return own.replicas
    is_edited = own.replicas != last.requested or not active
    if scaling.mode == "external":
        return own.replicas if is_edited or not active else seen.live_replicas(active).get(role, last.desired)
    move = seen.moves.get(role)
    count = own.replicas if is_edited else move.after if move and move.before == last.desired else last.desired
    demanded = seen.demand.get((active.name, role)) if active else None
    is_demanded = demanded is not None and seen.seconds_since(demanded) < _DEMAND_SECONDS
    return min(max(count, 1 if scaling.min is None else scaling.min, int(is_demanded)), scaling.max or count)
