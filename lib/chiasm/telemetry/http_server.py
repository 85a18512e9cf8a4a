"""A small HTTP server on its own port, for health probes, metrics and calls between services."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

_IDLE_SECONDS = 30


@asynccontextmanager
async def listening(host: str, port: int, routes: list[web.RouteDef]) -> AsyncIterator[None]:
    """Serves `routes` while the block runs."""
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1, keepalive_timeout=_IDLE_SECONDS)
    await runner.setup()
    try:
        await web.TCPSite(runner, host or None, port).start()
        yield
    finally:
        await runner.cleanup()
