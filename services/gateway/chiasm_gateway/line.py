"""The gateway's end of a GenerateMany stream: all its answers from one decoder."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

import grpc

from chiasm.errors import UnavailableError
from chiasm.rpc import STOPPING, UNREACHABLE, error_from_end
from chiasm.v1 import decoder_pb2 as wire

Responses: TypeAlias = AsyncGenerator[wire.GenerateResponse, None]


@dataclass
class _Inbox:
    """What has come for one call since its reader last looked."""

    changed: asyncio.Event = field(default_factory=asyncio.Event)
    unread: wire.GenerateResponse = field(default_factory=wire.GenerateResponse)
    has_ended: bool = False
    error: Exception | None = None


class Line:
    """It closes when its last call ends, so that a decoder that is stopping never waits for an idle one."""

    def __init__(self, stub: Any, on_retire: Callable[[], object]) -> None:
        """`on_retire` is called once, when the line should get no more calls."""
        self._on_retire: Callable[[], object] | None = on_retire
        self._numbers = count()
        self._inboxes: dict[int, _Inbox] = {}
        self._outbox: asyncio.Queue[wire.GenerateManyRequest | None] = asyncio.Queue()
        self._stream = stub.GenerateMany(self._requests())
        self._reading = asyncio.create_task(self._read())

    async def generate(self, request: wire.GenerateRequest) -> Responses:
        call = next(self._numbers)
        inbox = self._inboxes[call] = _Inbox()
        self._outbox.put_nowait(wire.GenerateManyRequest(call=call, request=request))
        try:
            while (has_unread := bool(inbox.unread.choices)) or not inbox.has_ended:
                if has_unread:
                    response, inbox.unread = inbox.unread, wire.GenerateResponse()
                    yield response
                else:
                    inbox.changed.clear()
                    await inbox.changed.wait()
            if inbox.error:
                raise inbox.error
        finally:
            if call in self._inboxes:
                self._outbox.put_nowait(wire.GenerateManyRequest(call=call))
                self._end(call, None)

    def _end(self, call: int, error: Exception | None) -> None:
        inbox = self._inboxes.pop(call)
        inbox.has_ended, inbox.error = True, error
        inbox.changed.set()
        if self._on_retire and (not self._inboxes or (isinstance(error, UnavailableError) and error.code == STOPPING)):
            self._on_retire()
            self._on_retire = None
        if not self._inboxes:
            self._outbox.put_nowait(None)
            self._stream.cancel()
            self._reading.cancel()

    async def _requests(self) -> AsyncIterator[wire.GenerateManyRequest]:
        while request := await self._outbox.get():
            yield request

    async def _read(self) -> None:
        failure: Exception = UnavailableError("The decoder ended its stream during the request.", code=UNREACHABLE)
        try:
            async for batch in self._stream:
                for event in batch.events:
                    if (inbox := self._inboxes.get(event.call)) is None:
                        continue
                    if event.HasField("end"):
                        self._end(event.call, error_from_end(event.end) if event.end.status else None)
                    else:  # deltas are appended, and the usage is replaced
                        inbox.unread.MergeFrom(event.response)
                        inbox.changed.set()
        except grpc.RpcError as status:
            failure = status
        finally:
            for call in list(self._inboxes):
                self._end(call, failure)
