"""Puts a gateway together."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import REGISTRY

from chiasm.settings import GatewaySettings
from chiasm.system.cpu_share import CoreShare
from chiasm.system.resources import join_address
from chiasm.telemetry.metrics import exposing
from chiasm_gateway import metrics
from chiasm_gateway.routes import Routes
from chiasm_gateway.routing.discovery import Directory, ListedDecoders

log = logging.getLogger(__name__)

_SWITCH_INTERVAL = 0.001  # how long a stream waits for the GIL while a thread reads a large body
_FAREWELL_SECONDS = 0.5  # for requests that are ended at shutdown to send their errors


@asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[None]:
    sys.setswitchinterval(_SWITCH_INTERVAL)
    CoreShare.join(lambda threads: None)  # it has no team, and only tells the models when it parses a large body
    directory = _choose_directory(settings)
    routes = Routes(settings, directory)
    REGISTRY.register(metrics.DecoderLoads(directory))
    metrics.IN_FLIGHT.set_function(lambda: routes.admission.in_flight.requests)
    metrics.BUFFERED.set_function(lambda: routes.admission.buffers.bytes)
    logging.getLogger("aiohttp.server").addFilter(_hide_malformed_request)
    # Cancelling a handler when its client leaves is what stops the decoder, and through it the encoders.
    runner = web.AppRunner(
        routes.application(),
        handler_cancellation=True,
        access_log=None,
        keepalive_timeout=settings.client_timeout,  # it runs from a connection's start, and until headers are whole
        shutdown_timeout=settings.shutdown_timeout + _FAREWELL_SECONDS,
    )
    async with directory.following(), exposing(settings, lambda: not routes.is_stopping):
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host or None, settings.port, backlog=1024).start()
            log.info("Serving HTTP on %s", join_address(settings.host, settings.port))
            yield
            routes.is_stopping = True
            await asyncio.sleep(settings.shutdown_delay)
            asyncio.get_running_loop().call_later(settings.shutdown_timeout, routes.admission.close)
            if running := routes.admission.in_flight.requests:
                log.info("Waiting for %d running requests. Ctrl-C ends them", running)
            await runner.cleanup()
        finally:
            routes.admission.close()
            with suppress(TimeoutError):
                await asyncio.wait_for(runner.cleanup(), _FAREWELL_SECONDS)


def _hide_malformed_request(record: logging.LogRecord) -> bool:
    """aiohttp's error quotes the line that it could not read, which may have a key."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg, record.args, record.exc_info = "A client sent malformed HTTP (%s)", (type(error).__name__,), None
    return True


def _choose_directory(settings: GatewaySettings) -> Directory:
    if not settings.kubernetes:
        return ListedDecoders(settings.decoder_address, settings.tls_dir)
    from chiasm_gateway.routing.kubernetes_discovery import ClusterDirectory  # the Kubernetes client is slow to import

    return ClusterDirectory(settings)
