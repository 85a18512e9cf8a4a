"""Multiplexes all of the gateway's generations on one decoder over a single GenerateMany stream.

A gRPC message costs far more than the token in it, so the decoder sends the output of many calls in each message.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import grpc

from chiasm.errors import ChiasmError, UnavailableError
from chiasm.net.rpc import STOPPING, UNREACHABLE, error_from_end
from chiasm.v1 import decoder_pb2 as wire
from chiasm_gateway.routing.streams import ResponseStream
from chiasm_gateway.routing.usage import UsageMeter

# A backlog is merged into responses of about this size, each of which takes a few milliseconds to turn into JSON.
_MERGED_BYTES = 32 * 1024


@dataclass
class _Inbox:
    """Queues the responses of one call until its reader takes them."""

    meter: UsageMeter
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    unread: deque[bytes] = field(default_factory=deque)  # serialized responses, which take the least memory
    has_ended: bool = False
    error: Exception | None = None

    def put(self, response: wire.GenerateResponse) -> None:
        """Queues a response. Raises `ChiasmError` if the reply buffer is then over its limit."""
        self.meter.usage.MergeFrom(response.usage)
        self.unread.append(response.SerializeToString())
        self.changed.set()
        self.meter.buffer.add(len(self.unread[-1]))

    def take(self) -> wire.GenerateResponse:
        """Removes the oldest unread responses, and returns them merged into one.

        Concatenated protobuf messages parse as one message: the deltas are appended, and the usage is replaced.
        """
        merged = bytearray()
        while self.unread and len(merged) < _MERGED_BYTES:
            merged += self.unread.popleft()
        self.meter.buffer.remove(len(merged))
        return wire.GenerateResponse.FromString(bytes(merged))


class MultiplexClient:
    """The client end of one GenerateMany stream.

    It closes the stream when its last call ends, so that a decoder that is stopping never waits for an idle stream.
    """

    def __init__(self, stub: Any, on_retire: Callable[[], object]) -> None:
        """`on_retire` is called once, when the stream must get no more calls: it is idle, or the decoder stops."""
        self._on_retire: Callable[[], object] | None = on_retire
        self._call_numbers = count()
        self._inboxes: dict[int, _Inbox] = {}
        self._outbox: asyncio.Queue[wire.GenerateManyRequest | None] = asyncio.Queue()
        self._stream = stub.GenerateMany(self._requests())
        self._reader = asyncio.create_task(self._read())

    async def generate(self, request: wire.GenerateRequest, meter: UsageMeter) -> ResponseStream:
        """Starts a call and yields its responses. Closing the generator cancels that call alone."""
        call = next(self._call_numbers)
        inbox = self._inboxes[call] = _Inbox(meter)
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
        self._outbox.put_nowait(wire.GenerateManyRequest(call=call))  # a call number with no request cancels it
        self._end(call, error)

    def _end(self, call: int, error: Exception | None) -> None:
        inbox = self._inboxes.pop(call)
        inbox.has_ended, inbox.error = True, error
        inbox.changed.set()
        is_stopping = isinstance(error, UnavailableError) and error.code == STOPPING
        if self._on_retire and (is_stopping or not self._inboxes):
            self._on_retire()
            self._on_retire = None
        if not self._inboxes:
            self._outbox.put_nowait(None)
            self._stream.cancel()
            self._reader.cancel()

    async def _requests(self) -> AsyncIterator[wire.GenerateManyRequest]:
        while request := await self._outbox.get():
            yield request

    async def _read(self) -> None:
        """Sorts the decoder's events into the inboxes. When the stream ends, it fails the calls that remain."""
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
                    except ChiasmError as error:  # the call's reader is too far behind
                        inbox.meter.buffer.remove(sum(map(len, inbox.unread)))
                        inbox.unread.clear()
                        self._cancel(event.call, error)
        except grpc.RpcError as status:
            failure = status
        finally:
            for call in list(self._inboxes):
                self._end(call, failure)
