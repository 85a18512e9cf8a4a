"""Exports the load that each decoder reports as Prometheus metrics of the gateway."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm_gateway.routing.discovery import Discovery


class DecoderLoadCollector(Collector):
    """Reads the last probe of each healthy decoder at every scrape, and the number of requests that wait for one."""

    def __init__(self, discovery: Discovery) -> None:
        self._discovery = discovery

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "decoder"]
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {  # by field of DecoderLoadResponse
            "running": GaugeMetricFamily(
                "chiasm_sequences_running", "Sequences that hold KV cache blocks.", labels=labels
            ),
            "waiting": GaugeMetricFamily(
                "chiasm_sequences_waiting", "Queued sequences, which hold no KV cache blocks.", labels=labels
            ),
            "used_blocks": GaugeMetricFamily(
                "chiasm_kv_blocks_used", "KV cache blocks that sequences hold.", labels=labels
            ),
            "total_blocks": GaugeMetricFamily("chiasm_kv_blocks", "Size of the KV cache, in blocks.", labels=labels),
            "preemptions": CounterMetricFamily(
                "chiasm_preemptions", "Sequences that were preempted to free KV cache blocks.", labels=labels
            ),
        }
        for peer in self._discovery.pool.peers:
            if peer.report and not peer.problem:
                for field, family in families.items():
                    value = getattr(peer.report.load, field)
                    family.add_metric([peer.report.description.served_names[0], peer.address], value)
        yield from families.values()
        held = GaugeMetricFamily(
            "chiasm_requests_held", "Requests that wait for a model to scale up from zero.", labels=["model"]
        )
        for model, count in self._discovery.held.items():
            held.add_metric([model], count)
        yield held
