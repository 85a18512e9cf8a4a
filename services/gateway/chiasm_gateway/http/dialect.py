"""The interface through which the middlewares follow the conventions of an HTTP API, such as OpenAI's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from aiohttp import web

from chiasm.documents import Json


class ErrorInfo(NamedTuple):
    """What a client is told about a failure, in any dialect."""

    status: int
    message: str
    param: str | None = None  # the request field at fault
    code: str | None = None


class Dialect(ABC):
    """How one HTTP API carries its API key and formats its errors.

    Everything else that is specific to an API is up to its handlers: request models, response bodies, and the framing
    and terminator of a stream.
    """

    @abstractmethod
    def read_api_key(self, request: web.Request) -> str | None:
        """Returns the API key that the request carries, or None if it has none in the form that this API uses."""

    @abstractmethod
    def unauthorized_message(self, request: web.Request) -> str:
        """Returns the error message for a request whose API key is missing or wrong."""

    @abstractmethod
    def error_body(self, error: ErrorInfo) -> Json:
        """Returns the JSON body of an error response."""

    @abstractmethod
    def error_headers(self, error: ErrorInfo) -> dict[str, str]:
        """Returns the headers that this API adds to an error response."""

    @abstractmethod
    def error_event(self, error: ErrorInfo) -> bytes:
        """Returns the server-sent event that ends a stream which fails after its headers were sent."""


DialectChooser: TypeAlias = Callable[[web.Request], Dialect]
