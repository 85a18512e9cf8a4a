"""Puts a gateway together."""

import logging
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from chiasm.machine import join_address
from chiasm.settings import GatewaySettings
from chiasm_gateway.decoders import Decoders
from chiasm_gateway.routes import Routes

log = logging.getLogger(__name__)

_DRAIN_SECONDS = 1
_SWITCH_INTERVAL = 0.001  # how long a stream waits for the GIL while a thread reads a large body


@asynccontextmanager
async def running(settings: GatewaySettings) -> AsyncIterator[None]:
    sys.setswitchinterval(_SWITCH_INTERVAL)
    decoders = Decoders(settings.decoder_address, settings.request_timeout)
    application = Routes(settings, decoders).application()
    # Cancelling a handler when its client leaves is what stops the decoder, and through it the encoders.
    runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=_DRAIN_SECONDS)
    async with decoders.pool:
        await runner.setup()
        try:
            await web.TCPSite(runner, settings.host, settings.port, backlog=1024).start()
            log.info("Serving HTTP on %s", join_address(settings.host, settings.port))
            yield
        finally:
            await runner.cleanup()
