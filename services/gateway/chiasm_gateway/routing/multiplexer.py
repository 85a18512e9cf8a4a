"""The gateway's end of a GenerateMany stream: all its answers from one decoder."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, TypeAlias

import grpc

from chiasm.errors import ChiasmError, UnavailableError
from chiasm.net.rpc import STOPPING, UNREACHABLE, error_from_end
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.routing.usage import Tally

Responses: TypeAlias = AsyncGenerator[wire.GenerateResponse, None]

_MERGED_BYTES = 32 * 1024  # of a backlog make one response, which takes a few milliseconds to turn into JSON


@dataclass
class _Inbox:
    """What has come for one call since its reader last looked."""

    tally: Tally
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    unread: deque[bytes] = field(default_factory=deque)  # serialized responses, which take the least memory
    has_ended: bool = False
    error: Exception | None = None

    def put(self, response: wire.GenerateResponse) -> None:
        self.tally.usage.MergeFrom(response.usage)
        self.unread.append(response.SerializeToString())
        self.changed.set()
        self.tally.buffer.add(len(self.unread[-1]))

    def take(self) -> wire.GenerateResponse:
        """Serialized messages that are joined read as one: deltas are appended, and the usage is replaced."""
        merged = bytearray()
        while self.unread and len(merged) < _MERGED_BYTES:
            merged += self.unread.popleft()
        self.tally.buffer.remove(len(merged))
        return wire.GenerateResponse.FromString(bytes(merged))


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

    async def generate(self, request: wire.GenerateRequest, tally: Tally) -> Responses:
        call = next(self._numbers)
        inbox = self._inboxes[call] = _Inbox(tally)
        self._outbox.put_nowait(wire.GenerateManyRequest(call=call, request=request))
        try:
            while inbox.unread or not inbox.has_ended:
                if inbox.unread:
                    yield inbox.take()
                    if inbox.unread:
                        await asyncio.sleep(0)  # a backlog must not keep other streams off the event loop
                else:
                    inbox.changed.clear()
                    await inbox.changed.wait()
            if inbox.error:
                raise inbox.error
        finally:
            if call in self._inboxes:
                self._cancel(call, None)

    def _cancel(self, call: int, error: Exception | None) -> None:
        self._outbox.put_nowait(wire.GenerateManyRequest(call=call))
        self._end(call, error)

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
                        continue
                    try:
                        inbox.put(event.response)
                    except ChiasmError as error:  # its reader is too far behind
                        inbox.tally.buffer.remove(sum(map(len, inbox.unread)))
                        inbox.unread.clear()
                        self._cancel(event.call, error)
        except grpc.RpcError as status:
            failure = status
        finally:
            for call in list(self._inboxes):
                self._end(call, failure)
