"""The operator's Prometheus metrics. Only the leader has any about models."""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.cluster import objects
from chiasm.telemetry.metrics import BRIEF_SECONDS
from chiasm_operator.controller.cache import Store

LEADER = Gauge("chiasm_operator_leader", "1 in the replica that holds the Lease.")
RECONCILES = Counter("chiasm_operator_reconciles", "Passes over a model: ok, stale or error.", ["outcome"])
RECONCILE_SECONDS = Histogram("chiasm_operator_reconcile_seconds", "One pass over a model.", buckets=BRIEF_SECONDS)
EVENTS = Counter("chiasm_operator_events", "Steps of rollouts and scaling, such as Promoted or Held.", ["reason"])


class Conditions(Collector):
    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        labels = ["model_namespace", "model", "type", "reason"]
        family = GaugeMetricFamily("chiasm_model_condition", "1 if a status condition is true, else 0.", labels=labels)
        for model in self._store.models():
            for resource in self._store.of(model, objects.MODEL_DEPLOYMENT):
                for each in resource.get("status", {}).get("conditions", []):
                    values = [*objects.key_of(resource), each["type"], each["reason"]]
                    family.add_metric(values, each["status"] == "True")
        yield family
