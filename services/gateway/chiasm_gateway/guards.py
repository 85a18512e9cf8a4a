"""What every request passes first: its id, the rules for other web origins, and API keys."""

import hashlib
import re
import uuid

from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm.errors import InvalidRequestError
from chiasm.settings import GatewayOptions
from chiasm_gateway.failures import UnauthorizedError

_ID_HEADER = "X-Request-Id"
_ID_KEY = web.RequestKey("request_id", str)
_PLAIN_ID = re.compile(r"[ -~]{1,128}")


def request_id(request: web.Request) -> str:
    """The client's own, or else a new one."""
    if _ID_KEY not in request:
        given = request.headers.get(_ID_HEADER, "")
        request[_ID_KEY] = given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex
    return request[_ID_KEY]


class Guards:
    def __init__(self, options: GatewayOptions, open_paths: set[str]) -> None:
        # Digests, so that the time a comparison takes says nothing of a key.
        self._keys = {_digest(key) for key in options.api_key}
        self._origins = {origin.rstrip("/").lower() for origin in options.allowed_origins}
        self._open_paths = open_paths

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._is_allowed_origin(request):  # a browser asks without its key
            return web.Response(status=204, headers=_preflight_headers(request))
        if self._keys and request.path not in self._open_paths:
            scheme, _, key = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or _digest(key.strip()) not in self._keys:
                problem = "The API key is wrong." if key else "An API key is needed, as Authorization: Bearer KEY."
                raise UnauthorizedError(problem, code="invalid_api_key")
        if request.headers.get(_ID_HEADER, "") not in ("", request_id(request)):
            raise InvalidRequestError(f"{_ID_HEADER} must be at most 128 printable ASCII characters.")
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[_ID_HEADER] = request_id(request)
        response.headers["X-Content-Type-Options"] = "nosniff"
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._is_allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = f"{_ID_HEADER}, Retry-After"

    def _is_allowed_origin(self, request: web.Request) -> bool:
        return "Origin" in request.headers and not self._origins.isdisjoint({"*", request.headers["Origin"].lower()})


def _preflight_headers(request: web.Request) -> dict[str, str]:
    wanted = re.findall(r"[A-Za-z0-9_-]+", request.headers.get("Access-Control-Request-Headers", ""))
    return {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": ", ".join(wanted),
        "Access-Control-Max-Age": "600",
    }


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()
