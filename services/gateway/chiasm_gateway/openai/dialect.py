"""How OpenAI's API carries its API key and formats its errors."""

from aiohttp import web

from chiasm.documents import Json
from chiasm.net.quarantine import TOO_MANY_TRIES
from chiasm_gateway.http.dialect import Dialect, ErrorInfo
from chiasm_gateway.openai.sse import encode_events


class OpenAIDialect(Dialect):
    """Reads the key from `Authorization: Bearer KEY`, and writes errors as `{"error": {...}}`."""

    def read_api_key(self, request: web.Request) -> str | None:
        scheme, credentials = _authorization(request)
        return credentials.strip() if scheme.lower() == "bearer" else None

    def unauthorized_message(self, request: web.Request) -> str:
        _, credentials = _authorization(request)
        return "The API key is wrong." if credentials else "An API key is needed, as Authorization: Bearer KEY."

    def error_body(self, error: ErrorInfo) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "server_error"
        return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}

    def error_headers(self, error: ErrorInfo) -> dict[str, str]:
        if error.code == TOO_MANY_TRIES:
            return {"X-Should-Retry": "false"}  # OpenAI's clients would otherwise retry a 500
        if error.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {}

    def error_event(self, error: ErrorInfo) -> bytes:
        """Returns the error body as one event. No [DONE] follows it."""
        return encode_events([self.error_body(error)])


def _authorization(request: web.Request) -> tuple[str, str]:
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    return scheme, credentials
