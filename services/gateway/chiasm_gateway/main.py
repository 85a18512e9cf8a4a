"""Puts a gateway together."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from chiasm.machine import join_address
from chiasm.settings import GatewaySettings
from chiasm_gateway.directory import Directory, ListedDecoders
from chiasm_gateway.routes import Routes

log = logging.getLogger(__name__)

_SWITCH_INTERVAL = 0.001  # how long a stream waits for the GIL while a thread reads a large body


@asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[None]:
    sys.setswitchinterval(_SWITCH_INTERVAL)
    directory = _choose_directory(settings)
    application = Routes(settings, directory).application()
    # Cancelling a handler when its client leaves is what stops the decoder, and through it the encoders.
    runner = web.AppRunner(
        application, handler_cancellation=True, access_log=None, shutdown_timeout=settings.shutdown_timeout
    )
    async with directory.following():
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host or None, settings.port, backlog=1024).start()
            log.info("Serving HTTP on %s", join_address(settings.host, settings.port))
            yield
        finally:
            await runner.cleanup()


def _choose_directory(settings: GatewaySettings) -> Directory:
    if not settings.kubernetes:
        return ListedDecoders(settings.decoder_address)
    from chiasm_gateway.cluster import ClusterDirectory  # the Kubernetes client is slow to import

    return ClusterDirectory(settings)
