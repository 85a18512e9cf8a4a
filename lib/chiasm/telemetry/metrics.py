"""Prometheus helpers that all services share. No label value may come from a request."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.settings import Process

# Histogram buckets, for long and for short durations.
SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
BRIEF_SECONDS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10)


class LoadCollector(Collector):
    """Exports the fields of a `Load` response as metrics, reading them at each scrape.

    `meanings` maps each field to its metric's name and help text. A name that ends in _total is a counter, and any
    other is a gauge.
    """

    def __init__(self, read: Callable[[], object], meanings: Mapping[str, tuple[str, str]]) -> None:
        self._read = read
        self._meanings = meanings
        REGISTRY.register(self)

    def collect(self) -> Iterator[Metric]:
        load = self._read()
        for field, (name, meaning) in self._meanings.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield kind(name, meaning, getattr(load, field))


async def show_metrics(request: object) -> Any:
    from aiohttp import web

    return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})


@asynccontextmanager
async def serving_metrics(settings: Process, is_healthy: Callable[[], bool] = lambda: True) -> AsyncIterator[None]:
    """Serves /metrics on --metrics-port while the block runs.

    It serves /health too, because a kubelet's gRPC probe cannot use TLS.
    """
    if settings.metrics_port is None:
        yield
        return
    from aiohttp import web  # imported late, because decoders and encoders need it for nothing else

    from chiasm.telemetry.http_server import listening

    async def show_health(request: web.Request) -> web.Response:
        return web.Response(status=200 if is_healthy() else 503)

    routes = [web.get("/metrics", show_metrics), web.get("/health", show_health)]
    async with listening(settings.host, settings.metrics_port, routes):
        yield
