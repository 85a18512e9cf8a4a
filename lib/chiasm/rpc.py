"""gRPC serving and dialling, and the one mapping between Chiasm's errors and gRPC status."""

import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from chiasm import errors
from chiasm.machine import MIB, join_address
from chiasm.settings import Listener
from chiasm.v1.decoder_pb2 import CallEnd

log = logging.getLogger(__name__)

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

# Far above gRPC's default, so that any client can send a large photo in one call.
_MAX_MESSAGE_BYTES = 256 * MIB
_MAX_DETAIL_CHARACTERS = 600  # a status travels in trailers of 8 KiB, where a character may take 12 bytes

_BROKEN_WRITE = "Internal error from Core"  # all that gRPC says when a connection breaks during a write

STOPPING = "stopping"  # the code with which a decoder that is shutting down turns a new call away
UNREACHABLE = "unreachable"  # the code of an error that the peer did not send itself

CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
    ("grpc.enable_http_proxy", 0),  # a proxy set for the Hub is not meant for peers
    # A frozen peer fails its calls. gRPC's own threads answer pings, so a merely busy one never does.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),
]

_STATUS: dict[type[errors.ChiasmError], grpc.StatusCode] = {
    errors.InvalidRequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.MismatchError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
    errors.DeadlineError: grpc.StatusCode.DEADLINE_EXCEEDED,
}
_ERROR = {status: kind for kind, status in _STATUS.items()} | {
    grpc.StatusCode.CANCELLED: errors.UnavailableError  # the server shut down during the call
}
_NUMBERED = {status.value[0]: status for status in grpc.StatusCode}


def error_from_status(error: Any, role: str = "service") -> errors.ChiasmError:
    """Takes a `grpc.RpcError`, blocking or asyncio."""
    trailers = {key: value for key, value in error.trailing_metadata() or ()}  # noqa: C416 (no mapping in asyncio)
    kind = _ERROR.get(error.code(), errors.ChiasmError)
    is_lost = kind is errors.UnavailableError or error.details() == _BROKEN_WRITE
    if is_lost and "chiasm-answered" not in trailers:
        return errors.UnavailableError(
            f"The {role} cannot be reached, or went away during the request.", code=UNREACHABLE
        )
    return kind(
        error.details() or error.code().name, param=trailers.get("chiasm-param"), code=trailers.get("chiasm-code")
    )


def error_from_end(end: CallEnd) -> errors.ChiasmError:
    kind = _ERROR.get(_NUMBERED.get(end.status, grpc.StatusCode.UNKNOWN), errors.ChiasmError)
    return kind(end.message, param=end.param or None, code=end.code or None)


def end_from_error(error: Exception, request_id: str) -> CallEnd:
    if not isinstance(error, errors.ChiasmError):
        log.error("Request %r failed", request_id, exc_info=error)
        error = errors.ChiasmError(f"{type(error).__name__}: {error}")
    status = _STATUS.get(type(error), grpc.StatusCode.INTERNAL).value[0]
    message = str(error)[:_MAX_DETAIL_CHARACTERS]
    return CallEnd(status=status, message=message, param=error.param or "", code=error.code or "")


@asynccontextmanager
async def errors_as_status(context: Context, request_id: str = "") -> AsyncIterator[None]:
    try:
        yield
    except Exception as error:
        end = end_from_error(error, request_id)
        trailers = (("chiasm-param", end.param), ("chiasm-code", end.code), ("chiasm-answered", "1"))
        await context.abort(_NUMBERED[end.status], end.message, tuple(each for each in trailers if each[1]))


@asynccontextmanager
async def serving(name: str, register: Callable[[grpc.aio.Server], None], listener: Listener) -> AsyncIterator[None]:
    """Serve one service, with standard health and reflection, for as long as the block runs."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    register(server)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    address = join_address(listener.host or "::", listener.port)
    try:
        server.add_insecure_port(address)
    except RuntimeError as error:
        raise errors.StartupError(f"Cannot listen on {address}. Choose another --port or --host.") from error
    await server.start()
    log.info("Serving %s on %s", name, address)
    try:
        yield
    finally:
        await checks.enter_graceful_shutdown()
        await server.stop(listener.shutdown_timeout)
