"""Prometheus metrics. Every label's values come from the deployment, never from a request."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.v1.decoder_pb2 import Usage
from chiasm_gateway.directory import Directory
from chiasm_gateway.failures import status_of
from chiasm_gateway.line import Responses

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
_CLIENT_LEFT = 499

_TOKEN_COUNTS = {  # by their field in Usage
    "prompt_tokens": "Prompt tokens, images included.",
    "completion_tokens": "Generated tokens.",
    "reasoning_tokens": "Generated tokens inside a thought.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "image_tokens": "Embedding slots in prompts.",
}


@dataclass
class Outcome:
    started: float
    model: str = ""  # until the request has named one that is served
    status: int = 200


class Metrics:
    def __init__(self, directory: Directory) -> None:
        self.registry = registry = CollectorRegistry()
        registry.register(_DecoderLoads(directory))
        self._requests = Counter(
            "chiasm_requests", "Ended requests; 499 is a client that left.", ["model", "status"], registry=registry
        )
        self._in_flight = Gauge("chiasm_requests_in_flight", "Requests being served.", registry=registry)
        self._first_token = Histogram(
            "chiasm_time_to_first_token_seconds", "From arrival.", ["model"], buckets=_SECONDS, registry=registry
        )
        self._duration = Histogram(
            "chiasm_request_duration_seconds", "Of complete answers.", ["model"], buckets=_SECONDS, registry=registry
        )
        self._tokens = {
            name: Counter(f"chiasm_{name}", meaning, ["model"], registry=registry)
            for name, meaning in _TOKEN_COUNTS.items()
        }

    @contextmanager
    def request(self) -> Iterator[Outcome]:
        outcome = Outcome(time.monotonic())
        self._in_flight.inc()
        try:
            yield outcome
        except asyncio.CancelledError:
            outcome.status = _CLIENT_LEFT
            raise
        except Exception as error:
            outcome.status = status_of(error)
            raise
        finally:
            self._in_flight.dec()
            self._requests.labels(outcome.model, outcome.status).inc()

    async def watch(self, outcome: Outcome, responses: Responses) -> Responses:
        usage = Usage()
        try:
            async with aclosing(responses):
                async for response in responses:
                    if not usage.completion_tokens:
                        self._first_token.labels(outcome.model).observe(time.monotonic() - outcome.started)
                    usage = response.usage
                    yield response
            self._duration.labels(outcome.model).observe(time.monotonic() - outcome.started)
        except GeneratorExit:
            outcome.status = _CLIENT_LEFT
            raise
        except Exception as error:
            outcome.status = status_of(error)  # the reply may already have begun with a 200
            raise
        finally:
            for name, counter in self._tokens.items():
                counter.labels(outcome.model).inc(getattr(usage, name))


class _DecoderLoads(Collector):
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
