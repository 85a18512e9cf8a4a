"""Counts, traces and logs each request that does work."""

import asyncio
import logging
import time
from contextlib import aclosing

from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm.telemetry.logs import current_request
from chiasm.telemetry.traces import Span
from chiasm_gateway import metrics
from chiasm_gateway.http.errors import CLIENT_LEFT, status_of
from chiasm_gateway.http.request_context import Visit, visit_of
from chiasm_gateway.routing.multiplexer import Responses

log = logging.getLogger(__name__)


class Observer:
    def __init__(self, counted_paths: set[str], logs_requests: bool) -> None:
        self._counted_paths = counted_paths
        self._log_level = logging.INFO if logs_requests else logging.DEBUG

    @web.middleware
    async def observe(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        visit, status = visit_of(request), 200
        current_request.set(visit.id)
        if request.method != "POST" or request.match_info.http_exception:
            return await handler(request)
        with Span(f"POST {request.path}", request.headers.get("traceparent", "")) as span:
            visit.traceparent = span.traceparent
            try:
                return await handler(request)
            except asyncio.CancelledError:
                status = CLIENT_LEFT
                raise
            except Exception as error:
                status = status_of(error)  # though a stream may have begun with a 200
                raise
            finally:
                self._record(request.path, visit, status, span)

    def _record(self, path: str, visit: Visit, status: int, span: Span) -> None:
        seconds, usage = time.monotonic() - visit.started, visit.usage
        if path in self._counted_paths:
            metrics.REQUESTS.labels(visit.model, status).inc()
            if status == 200:
                metrics.DURATION.labels(visit.model).observe(seconds)
            for name, counter in metrics.TOKENS.items() if visit.model else ():
                counter.labels(visit.model).inc(getattr(usage, name))
        span.note(
            {
                "http.response.status_code": status,
                "gen_ai.request.id": visit.id,
                "gen_ai.response.model": visit.model,
                "gen_ai.usage.input_tokens": usage.prompt_tokens,
                "gen_ai.usage.output_tokens": usage.completion_tokens,
            }
        )
        tokens = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        fields = {"path": path, "status": status, "seconds": round(seconds, 3), "model": visit.model, **tokens}
        message = "%(path)s: %(status)d after %(seconds).3f s, with %(prompt_tokens)d + %(completion_tokens)d tokens"
        log.log(self._log_level, message, fields, extra={"fields": fields})


async def watch(visit: Visit, responses: Responses) -> Responses:
    async with aclosing(responses):
        is_first = True
        async for response in responses:
            if is_first:
                metrics.FIRST_TOKEN.labels(visit.model).observe(time.monotonic() - visit.started)
                is_first = False
            yield response
