"""The gateway's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.telemetry.metrics import SECONDS
from chiasm_gateway.routing.discovery import Directory

_TOKEN_COUNTS = {  # by their field in Usage
    "prompt_tokens": "Prompt tokens, images included.",
    "completion_tokens": "Generated tokens.",
    "reasoning_tokens": "Generated tokens inside a thought.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "image_tokens": "Embedding slots in prompts.",
}

REQUESTS = Counter("chiasm_requests", "Ended chats and completions; 499 is a client that left.", ["model", "status"])
IN_FLIGHT = Gauge("chiasm_requests_in_flight", "Requests being served.")
BUFFERED = Gauge("chiasm_buffered_bytes", "Memory in use under --max-buffered-mib.")
FIRST_TOKEN = Histogram("chiasm_time_to_first_token_seconds", "From arrival.", ["model"], buckets=SECONDS)
DURATION = Histogram("chiasm_request_duration_seconds", "Of complete answers.", ["model"], buckets=SECONDS)
RESUMPTIONS = Counter("chiasm_resumptions", "Answers that went on with another decoder.", ["model"])
IGNORED_FIELDS = Counter("chiasm_ignored_fields", "Unknown keys that were ignored in requests.")
TOKENS = {name: Counter(f"chiasm_{name}", meaning, ["model"]) for name, meaning in _TOKEN_COUNTS.items()}


class DecoderLoads(Collector):
    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    def collect(self) -> Iterator[Metric]:
        labels = ["model", "decoder"]
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {
            "running": GaugeMetricFamily("chiasm_sequences_running", "Sequences with KV blocks.", labels=labels),
            "waiting": GaugeMetricFamily("chiasm_sequences_waiting", "Sequences with none.", labels=labels),
            "used_blocks": GaugeMetricFamily("chiasm_kv_blocks_used", "KV blocks that sequences hold.", labels=labels),
            "total_blocks": GaugeMetricFamily("chiasm_kv_blocks", "All KV blocks.", labels=labels),
            "preemptions": CounterMetricFamily(
                "chiasm_preemptions", "Sequences that lost their blocks.", labels=labels
            ),
        }
        for peer in self._directory.pool.peers:
            if peer.report and not peer.problem:
                for field, family in families.items():
                    value = getattr(peer.report.load, field)
                    family.add_metric([peer.report.description.served_names[0], peer.address], value)
        yield from families.values()
        held = GaugeMetricFamily("chiasm_requests_held", "Requests that wait for a model to wake.", labels=["model"])
        for model, count in self._directory.held.items():
            held.add_metric([model], count)
        yield held
