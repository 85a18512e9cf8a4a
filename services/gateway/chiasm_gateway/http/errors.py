"""The one mapping from Chiasm's errors to HTTP status and OpenAI's error shape."""

import logging
from contextlib import suppress
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm import errors
from chiasm.net.quarantine import TOO_MANY_TRIES
from chiasm_gateway.http.request_context import visit_of

log = logging.getLogger(__name__)

CLIENT_LEFT = 499


class TooLargeError(errors.ChiasmError):
    """A body over the limit."""


class UnauthorizedError(errors.ChiasmError):
    """A missing or wrong API key."""


class SilentClientError(errors.ChiasmError):
    """A body that stopped coming."""


class RateLimitError(errors.ChiasmError):
    """A key that is over its rate."""

    def __init__(self, message: str, seconds: int) -> None:
        super().__init__(message, code="rate_limit_exceeded")
        self.seconds = seconds


_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_STATUS: dict[type[errors.ChiasmError], int] = {
    errors.InvalidRequestError: 400,
    UnauthorizedError: 401,
    errors.NotFoundError: 404,
    SilentClientError: 408,
    TooLargeError: 413,
    RateLimitError: 429,
    errors.MismatchError: 503,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}


def status_of(error: Exception) -> int:
    if isinstance(error, web.HTTPException):
        return error.status
    if isinstance(error, ConnectionError):
        return CLIENT_LEFT
    return _STATUS.get(type(error), 500) if isinstance(error, errors.ChiasmError) else 500


def _describe(error: Exception) -> dict[str, Any]:
    if not isinstance(error, errors.ChiasmError):
        log.error("A request failed", exc_info=error)
        error = errors.ChiasmError(f"The gateway failed with {type(error).__name__}. Its log has the details.")
    return _body(status_of(error), str(error), error.param, error.code)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A stream that has begun ends with an error event, and with no [DONE]."""
    try:
        return await handler(request)
    except web.HTTPException as error:  # an unknown route or method
        body = _body(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return web.json_response(body, status=error.status, headers=headers)
    except Exception as error:
        status, stream = status_of(error), visit_of(request).stream
        if status == CLIENT_LEFT:
            return web.Response(status=status) if stream is None else stream
        if stream is not None:
            with suppress(ConnectionError):
                await stream.write_eof(b"data: %b\n\n" % orjson.dumps(_describe(error)))
            return stream
        return web.json_response(_describe(error), status=status, headers=_headers(error, status))


def _headers(error: Exception, status: int) -> dict[str, str] | None:
    if isinstance(error, RateLimitError):
        return {"Retry-After": str(error.seconds)}
    if isinstance(error, errors.ChiasmError) and error.code == TOO_MANY_TRIES:
        return {"X-Should-Retry": "false"}  # OpenAI's clients would otherwise retry a 500
    return _HEADERS.get(status)


def _body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
