"""One HTTP request, as the middlewares and its route know it."""

import hashlib
import re
import time
import uuid
from dataclasses import dataclass, field

from aiohttp import web

from chiasm.net.admission import MemoryAccount, ReplyBuffer
from chiasm.net.uploads import Files
from chiasm.v1.decoder_pb2 import Usage
from chiasm_gateway.routing.usage import Tally, total_usage

ID_HEADER = "X-Request-Id"

_PLAIN_ID = re.compile(r"[ -~]{1,128}")


@dataclass
class Visit:
    id: str  # the client's own, or else a new one
    started: float = field(default_factory=time.monotonic)
    tenant: bytes = b""  # the digest of its API key
    traceparent: str = ""
    account: MemoryAccount = field(init=False)  # these two once it is admitted
    reply_buffer: ReplyBuffer = field(init=False)
    model: str = ""  # until it has named one that is served
    ignored_fields: list[str] = field(default_factory=list)  # the unknown keys in its body
    files: Files = field(default_factory=dict)  # its large media, which its request names by digest
    tallies: list[Tally] = field(default_factory=list)  # one for each prompt
    stream: web.StreamResponse | None = None  # once its headers are sent

    @property
    def usage(self) -> Usage:
        return total_usage([tally.usage for tally in self.tallies])

    def new_tally(self) -> Tally:
        self.tallies.append(Tally(self.reply_buffer))
        return self.tallies[-1]

    def salt(self, cache_salt: str) -> str:
        """No `cache_salt` gives one key the caches of another."""
        return hashlib.sha256(self.tenant + cache_salt.encode()).hexdigest() if self.tenant else cache_salt


_KEY = web.RequestKey("visit", Visit)


def visit_of(request: web.BaseRequest) -> Visit:
    if _KEY not in request:
        given = request.headers.get(ID_HEADER, "")
        request[_KEY] = Visit(given if _PLAIN_ID.fullmatch(given) else uuid.uuid4().hex)
    return request[_KEY]
