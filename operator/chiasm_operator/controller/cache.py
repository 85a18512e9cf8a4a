"""The operator's copy of the cluster. Watches, its own writes and full listings all feed it."""

from collections import defaultdict
from collections.abc import Callable

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube
from chiasm.cluster.objects import Key, Kind, key_of
from chiasm.documents import Json
from chiasm_operator.api.names import Names
from chiasm_operator.plan.manifests import CHILD_KINDS

WATCHED = {objects.MODEL_DEPLOYMENT: "", **dict.fromkeys([*CHILD_KINDS.values(), objects.POD], objects.MANAGED)}


class Store:
    """Objects are grouped by model: a namespace and the value of the model label."""

    def __init__(self, on_change: Callable[[Key], None]) -> None:
        self._on_change = on_change
        self._items: dict[Kind, dict[Key, Json]] = {kind: {} for kind in WATCHED}
        self._by_model: defaultdict[Key, dict[tuple[Kind, Key], Json]] = defaultdict(dict)

    def models(self) -> list[Key]:
        """The oldest first."""
        resources = self._items[objects.MODEL_DEPLOYMENT].values()
        return [_model_of(each) for each in sorted(resources, key=lambda each: each["metadata"]["creationTimestamp"])]

    def of(self, model: Key, *kinds: Kind) -> list[Json]:
        return [item for (kind, _), item in self._by_model.get(model, {}).items() if kind in kinds]

    def put(self, kind: Kind, given: Json) -> None:
        """A watch may lag behind the reply to a write, so an older version is passed over."""
        known = self._items[kind].get(key_of(given))
        if known is None or _version(known) < _version(given):
            self._replace(kind, key_of(given), given)

    def drop(self, kind: Kind, given: Json) -> None:
        known = self._items[kind].get(key_of(given))
        if known and _version(known) <= _version(given):
            self._replace(kind, key_of(given), None)

    async def resync(self, kube: Kube, namespace: str | None) -> None:
        """A watch that starts again says nothing of what was deleted meanwhile."""
        for kind, selector in WATCHED.items():
            before = dict(self._items[kind])
            listed, _ = await kube.list(kind, namespace, selector)
            for key in before.keys() | listed.keys():
                known, item = self._items[kind].get(key), listed.get(key)
                is_untouched = known is before.get(key)  # or else the listing may be the older of the two
                if is_untouched and (known and _version(known)) != (item and _version(item)):
                    self._replace(kind, key, item)

    def _replace(self, kind: Kind, key: Key, given: Json | None) -> None:
        if known := self._items[kind].pop(key, None):
            del self._by_model[model := _model_of(known)][kind, key]
            if not self._by_model[model]:
                del self._by_model[model]
            self._on_change(model)
        if given:
            item = self._items[kind][key] = _trimmed(kind, given)
            self._by_model[_model_of(item)][kind, key] = item
            self._on_change(_model_of(item))


def model_key(resource: Key) -> Key:
    return Key(resource.namespace, Names(resource.name).label)


def _model_of(item: Json) -> Key:
    if item["kind"] == objects.MODEL_DEPLOYMENT.name:
        return model_key(key_of(item))
    return Key(item["metadata"]["namespace"], objects.label(item, objects.MODEL_LABEL))


def _version(item: Json) -> int:
    return int(item["metadata"]["resourceVersion"])


def _trimmed(kind: Kind, item: Json) -> Json:
    """Without the bulk that no plan reads. A listing leaves out each item's kind."""
    others = [
        entry
        for entry in item["metadata"].get("managedFields", [])
        if entry["manager"] != objects.MANAGER and "f:spec" in entry.get("fieldsV1", {})
    ]
    metadata = item["metadata"] | {"managedFields": others}
    if kind is objects.POD:
        return {"kind": kind.name, "metadata": metadata | {"managedFields": []}, "status": item.get("status", {})}
    return item | {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
