"""The one mapping from Chiasm's errors to HTTP status and OpenAI's error shape."""

import logging
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm import errors

log = logging.getLogger(__name__)


class TooLargeError(errors.ChiasmError):
    """A body over the limit."""


class UnauthorizedError(errors.ChiasmError):
    """A missing or wrong API key."""


_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
_STATUS: dict[type[errors.ChiasmError], int] = {
    errors.InvalidRequestError: 400,
    UnauthorizedError: 401,
    errors.NotFoundError: 404,
    TooLargeError: 413,
    errors.MismatchError: 503,
    errors.UnavailableError: 503,
    errors.DeadlineError: 504,
}


def status_of(error: Exception) -> int:
    if isinstance(error, web.HTTPException):
        return error.status
    return _STATUS.get(type(error), 500) if isinstance(error, errors.ChiasmError) else 500


def describe(error: Exception) -> dict[str, Any]:
    if not isinstance(error, errors.ChiasmError):
        log.error("A request failed", exc_info=error)
        error = errors.ChiasmError(f"The gateway failed with {type(error).__name__}. Its log has the details.")
    return _body(status_of(error), str(error), error.param, error.code)


@web.middleware
async def errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as error:  # an unknown route or method
        body = _body(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
        return web.json_response(body, status=error.status, headers=headers)
    except Exception as error:
        status = status_of(error)
        return web.json_response(describe(error), status=status, headers=_HEADERS.get(status))


def _body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
