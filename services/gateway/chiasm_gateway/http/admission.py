"""Whether a request is let in, and how long it may stay."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm.errors import DeadlineError, UnavailableError
from chiasm.net.admission import BufferLimit, MemoryAccount, ReplyBuffer, RequestLimit
from chiasm.net.rpc import STOPPING
from chiasm.settings import GatewayOptions
from chiasm.system.resources import MIB
from chiasm_gateway.http.rate_limit import Rate
from chiasm_gateway.http.request_context import visit_of


class Admission:
    def __init__(self, options: GatewayOptions) -> None:
        self.in_flight = RequestLimit("gateway", options.max_requests, "--max-requests")
        self.buffers = BufferLimit("gateway", options.max_buffered_mib)
        self._reply_too_large = (
            f"More than {options.max_reply_mib} MiB of the reply has not been sent (--max-reply-mib). Stream it and "
            "read it as it comes, or lower n, max_tokens or top_logprobs."
        )
        self._options = options
        self._requests = Rate(options.key_requests_per_minute, "requests")
        self._tokens = Rate(options.key_tokens_per_minute, "tokens")
        self._time_limits: set[asyncio.Timeout] = set()
        self._is_closed = False

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "POST":  # health and metrics must answer under any load
            return await handler(request)
        visit, now = visit_of(request), time.monotonic()
        with self.in_flight.admit(), MemoryAccount(self.buffers) as visit.account:
            visit.reply_buffer = ReplyBuffer(visit.account, self._options.max_reply_mib * MIB, self._reply_too_large)
            self._requests.require_one(visit.tenant, now)
            self._tokens.require_one(visit.tenant, now)
            self._requests.spend(visit.tenant, 1, now)
            _drop_when_silent(request, self._options.client_timeout)
            try:
                async with self._time_limit():
                    return await handler(request)
            finally:
                tokens = sum(tally.charged_tokens for tally in visit.tallies)
                visit.files = {}  # aiohttp keeps a connection's last request until the next one comes
                self._tokens.spend(visit.tenant, tokens, time.monotonic())

    def close(self) -> None:
        """Ends every request now, with an error that its client can read."""
        self._is_closed = True
        for limit in self._time_limits:
            if not limit.expired():
                limit.reschedule(0)

    @asynccontextmanager
    async def _time_limit(self) -> AsyncIterator[None]:
        seconds = self._options.request_timeout
        try:
            async with asyncio.timeout(seconds) as limit:
                self._time_limits.add(limit)
                yield
        except TimeoutError as error:
            if not limit.expired():
                raise
            if self._is_closed:
                problem = "The gateway is shutting down: it was interrupted, or has waited for --shutdown-timeout."
                raise UnavailableError(problem, code=STOPPING) from error
            raise DeadlineError(f"The request took more than {seconds} seconds (--request-timeout).") from error
        finally:
            self._time_limits.discard(limit)


def _drop_when_silent(request: web.Request, seconds: int) -> None:
    """Only the kernel knows that a client has vanished or stopped reading: its buffers hide that for megabytes."""
    if request.transport and hasattr(socket, "TCP_USER_TIMEOUT"):
        connection, probe_seconds = request.transport.get_extra_info("socket"), min(10, seconds)
        with suppress(OSError):  # it has closed already
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, seconds * 1000)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_seconds)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_seconds)
