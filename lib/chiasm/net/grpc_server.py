"""Runs a gRPC server: binds its port, reports its health, and drains it at shutdown."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from chiasm.errors import StartupError
from chiasm.net import rpc, tls
from chiasm.settings import Listener
from chiasm.system.resources import join_address
from chiasm.system.watchdog import Watchdog
from chiasm.telemetry.metrics import serving_metrics

log = logging.getLogger(__name__)

_OPTIONS = [
    *rpc.OPTIONS,
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.server_handshake_timeout_ms", 30_000),  # for a connection that sends nothing
]


@asynccontextmanager
async def serving(
    name: str,
    register: Callable[[grpc.aio.Server], None],
    listener: Listener,
    watchdog: Watchdog,
    refuse_new_calls: Callable[[], None] = lambda: None,
) -> AsyncIterator[None]:
    """Serves one gRPC service, with standard health checks and reflection, while the block runs.

    When the block ends, the server drains: health checks fail for --shutdown-delay, `refuse_new_calls` is called, and
    running calls get --shutdown-timeout to finish.
    """
    server = grpc.aio.server(options=_OPTIONS)
    register(server)
    checks, is_healthy = health.aio.HealthServicer(), True
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)

    async def fail_checks() -> None:
        nonlocal is_healthy
        is_healthy = False
        await checks.enter_graceful_shutdown()

    async def fail_checks_when_stuck() -> None:
        await watchdog.until_stuck()
        await fail_checks()

    address = _listen(server, listener)
    await server.start()
    watching = asyncio.create_task(fail_checks_when_stuck())
    try:
        async with serving_metrics(listener, lambda: is_healthy):
            log.info("Serving %s on %s", name, address)
            yield
            await fail_checks()
            await asyncio.sleep(listener.shutdown_delay)
            refuse_new_calls()
            await server.stop(listener.shutdown_timeout)
    finally:
        watching.cancel()
        await server.stop(0)


def _listen(server: grpc.aio.Server, listener: Listener) -> str:
    address = join_address(listener.host or "::", listener.port)
    try:
        if listener.tls_dir:
            server.add_secure_port(address, tls.server_credentials(listener.tls_dir))
        else:
            server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(f"Cannot listen on {address}. Choose another --port or --host.") from error
    return address
