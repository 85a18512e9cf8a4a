"""What every request passes first: its id, the rules for other web origins, and API keys."""

import hashlib
import re

from aiohttp import web
from aiohttp.typedefs import Handler

from chiasm.errors import InvalidRequestError
from chiasm.settings import GatewayOptions
from chiasm_gateway.http.errors import UnauthorizedError
from chiasm_gateway.http.request_context import ID_HEADER, visit_of
from chiasm_gateway.http.unknown_fields import IGNORED_HEADER, header_value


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
            if scheme.lower() != "bearer" or (tenant := _digest(key.strip())) not in self._keys:
                problem = "The API key is wrong." if key else "An API key is needed, as Authorization: Bearer KEY."
                raise UnauthorizedError(problem, code="invalid_api_key")
            visit_of(request).tenant = tenant
        if request.headers.get(ID_HEADER, "") not in ("", visit_of(request).id):
            raise InvalidRequestError(f"{ID_HEADER} must be at most 128 printable ASCII characters.")
        return await handler(request)

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers[ID_HEADER] = visit_of(request).id
        response.headers["X-Content-Type-Options"] = "nosniff"
        if ignored := visit_of(request).ignored_fields:
            response.headers[IGNORED_HEADER] = header_value(ignored)
        if self._origins:
            response.headers["Vary"] = "Origin"
        if self._is_allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = f"{ID_HEADER}, Retry-After, {IGNORED_HEADER}"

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
