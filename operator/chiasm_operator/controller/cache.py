"""Keeps the operator's in-memory copy of the cluster, fed by watches, full listings and replies to its own writes."""

from collections import defaultdict
from collections.abc import Callable

from chiasm.cluster import objects
from chiasm.cluster.kube import Kube
from chiasm.cluster.objects import Key, Kind, key_of
from chiasm.documents import Json
from chiasm_operator.api.names import Names
from chiasm_operator.plan.manifests import CHILD_KINDS

# Each watched kind, with its label selector.
WATCHED = {objects.MODEL_DEPLOYMENT: "", **dict.fromkeys([*CHILD_KINDS.values(), objects.POD], objects.MANAGED)}


class ObjectCache:
    """Holds the watched objects, grouped by model, and calls `on_change` with the model whenever one changes.

    A model's key is its namespace and the value of its chiasm.dev/model label.
    """

    def __init__(self, on_change: Callable[[Key], None]) -> None:
        self._on_change = on_change
        self._items: dict[Kind, dict[Key, Json]] = {kind: {} for kind in WATCHED}
        self._by_model: defaultdict[Key, dict[tuple[Kind, Key], Json]] = defaultdict(dict)

    def models(self) -> list[Key]:
        """Returns the keys of all models, oldest first."""
        resources = self._items[objects.MODEL_DEPLOYMENT].values()
        return [_model_of(each) for each in sorted(resources, key=lambda each: each["metadata"]["creationTimestamp"])]

    def of(self, model: Key, *kinds: Kind) -> list[Json]:
        return [item for (kind, _), item in self._by_model.get(model, {}).items() if kind in kinds]

    def put(self, kind: Kind, given: Json) -> None:
        """Stores an object, unless the cache has a newer version: a watch may lag behind the reply to a write."""
        known = self._items[kind].get(key_of(given))
        if known is None or _version(known) < _version(given):
            self._replace(kind, key_of(given), given)

    def drop(self, kind: Kind, given: Json) -> None:
        known = self._items[kind].get(key_of(given))
        if known and _version(known) <= _version(given):
            self._replace(kind, key_of(given), None)

    async def resync(self, kube: Kube, namespace: str | None) -> None:
        """Lists every watched kind and corrects the cache. A restarted watch does not report deletions it missed."""
        for kind, selector in WATCHED.items():
            before = dict(self._items[kind])
            listed, _ = await kube.list(kind, namespace, selector)
            for key in before.keys() | listed.keys():
                known, item = self._items[kind].get(key), listed.get(key)
                is_untouched = known is before.get(key)  # otherwise the listing may be older than the cache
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
    """Returns an object without the bulky fields that no plan reads, and with its kind, which listings leave out."""
    others = [
        entry
        for entry in item["metadata"].get("managedFields", [])
        if entry["manager"] != objects.MANAGER and "f:spec" in entry.get("fieldsV1", {})
    ]
    metadata = item["metadata"] | {"managedFields": others}
    if kind is objects.POD:
        return {"kind": kind.name, "metadata": metadata | {"managedFields": []}, "status": item.get("status", {})}
    return item | {"apiVersion": kind.api_version, "kind": kind.name, "metadata": metadata}
