"""One HTTP request, as the middlewares and its route know it."""

import hashlib
import re
import time
import uuid
from dataclasses import dataclass, field

from aiohttp import web

from chiasm.capacity import Reserve
from chiasm.v1.decoder_pb2 import Usage

ID_HEADER = "X-Request-Id"

_PLAIN_ID = re.compile(r"[ -~]{1,128}")


@dataclass
class Visit:
    id: str  # the client's own, or else a new one
    started: float = field(default_factory=time.monotonic)
    tenant: bytes = b""  # the digest of its API key
    traceparent: str = ""
    reserve: Reserve = field(init=False)  # once it is admitted
    model: str = ""  # until it has named one that is served
    usage: Usage = field(default_factory=Usage)
    stream: web.StreamResponse | None = None  # once its headers are sent

    def salt(self, cache_salt: str) -> str:
        """No `cache_salt` gives one key the caches of another."""
        return hashlib.sha256(self.tenant + cache_salt.encode()).hexdigest() if self.tenant else cache_salt


_KEY = web.RequestKey("visit", Visit)


def visit_of(request: web.BaseRequest) -> Visit:
    if _KEY not in request:
        given = request.headers.get(ID_HEADER, "")
        request[_KEY] = Visit(given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex)
    return request[_KEY]
