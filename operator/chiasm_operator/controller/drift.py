"""Detects drift: differences between a live child object and the manifest that the operator applied."""

from typing import Any

from chiasm.documents import Json

# The fields that others may set: an autoscaler's replica count, and the annotation of `kubectl rollout restart`.
_OPEN_PATHS = (
    ("f:replicas",),
    ("f:template", "f:metadata", "f:annotations", "f:kubectl.kubernetes.io/restartedAt"),
)


def contains(live: Any, wanted: Any) -> bool:
    """Tells whether `live` has every value of `wanted`.

    The API server adds defaults and leaves out empty values, and both still match. A missing boolean may default to
    true, so it does not match false.
    """
    if isinstance(wanted, dict):
        return isinstance(live or {}, dict) and all(contains((live or {}).get(key), it) for key, it in wanted.items())
    if isinstance(wanted, list):
        return len(live or []) == len(wanted) and all(map(contains, live or [], wanted))
    return bool(live == wanted or (live is None and wanted == ""))


def foreign_fields(entry: Json) -> Json:
    """Returns the spec fields that one managedFields entry owns, except those that others may set.

    A server-side apply by the operator would leave such fields in place.
    """
    return _without_open_paths(entry.get("fieldsV1", {}).get("f:spec", {}), ())


def take_over(entries: list[Json], manager: str) -> list[Json]:
    """Rewrites managedFields so that `manager` owns all foreign fields, and its next apply removes them."""
    own = next((each for each in entries if each["manager"] == manager and each["operation"] == "Apply"), None)
    others, taken = [], own["fieldsV1"] if own else {}
    for entry in entries:
        if entry is own:
            continue
        if foreign := foreign_fields(entry):
            taken = _union(taken, {"f:spec": foreign})
        else:
            others.append(entry)
    heading = {
        "manager": manager,
        "operation": "Apply",
        "apiVersion": entries[0]["apiVersion"],
        "fieldsType": "FieldsV1",
    }
    return [heading | {"fieldsV1": taken}, *others]


def _without_open_paths(fields: Json, path: tuple[str, ...]) -> Json:
    kept = {}
    for name, inner in fields.items():
        here = (*path, name)
        if not any(each[: len(here)] == here for each in _OPEN_PATHS):
            kept[name] = inner
        elif here not in _OPEN_PATHS and (rest := _without_open_paths(inner, here)).keys() - {"."}:
            kept[name] = rest
    return kept


def _union(one: Json, other: Json) -> Json:
    return {name: _union(one.get(name, {}), other.get(name, {})) for name in one | other}
