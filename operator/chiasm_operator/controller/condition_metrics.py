"""Exports the models' status conditions to Prometheus."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.cluster import objects
from chiasm_operator.controller.cache import ObjectCache


class ConditionCollector(Collector):
    """Reads the conditions from the cache at each scrape. A standby's cache is empty, so it exports none."""

    def __init__(self, cache: ObjectCache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        labels = ["model_namespace", "model", "type", "reason"]
        family = GaugeMetricFamily("chiasm_model_condition", "1 if a status condition is true, else 0.", labels=labels)
        for model in self._cache.models():
            for resource in self._cache.of(model, objects.MODEL_DEPLOYMENT):
                for each in resource.get("status", {}).get("conditions", []):
                    values = [*objects.key_of(resource), each["type"], each["reason"]]
                    family.add_metric(values, each["status"] == "True")
        yield family
