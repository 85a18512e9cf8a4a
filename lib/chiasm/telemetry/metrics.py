"""What the four parts' Prometheus metrics have in common. No label's value comes from a request."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from chiasm.settings import Process

SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160)
BRIEF_SECONDS = (0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.25, 2.5, 5, 10)


class Readings(Collector):
    """Shows fields of a `Load` reply. `meanings` has each field's metric and help; a counter's name ends in _total."""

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
async def exposing(settings: Process, is_healthy: Callable[[], bool] = lambda: True) -> AsyncIterator[None]:
    """Serves --metrics-port. It has /health too, because a kubelet's gRPC probe cannot use TLS."""
    if settings.metrics_port is None:
        yield
        return
    from aiohttp import web  # which a decoder or an encoder needs for nothing else

    from chiasm.telemetry.http_server import listening

    async def show_health(request: web.Request) -> web.Response:
        return web.Response(status=200 if is_healthy() else 503)

    routes = [web.get("/metrics", show_metrics), web.get("/health", show_health)]
    async with listening(settings.host, settings.metrics_port, routes):
        yield
