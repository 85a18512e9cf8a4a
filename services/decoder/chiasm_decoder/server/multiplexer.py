"""The decoder's end of a GenerateMany stream, which multiplexes many Generate calls over one gRPC stream."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from chiasm.errors import InvalidRequestError
from chiasm.net.rpc import Context, end_from_error
from chiasm.system.resources import MIB
from chiasm.v1 import decoder_pb2 as wire

_MAX_UNSENT_BYTES = MIB  # above this, the calls wait for the writer, and so their deltas are merged


class MultiplexServer:
    """Runs each call of one stream as a task, and batches the responses of all calls into shared messages."""

    def __init__(self, generate: Callable[[wire.GenerateRequest], AsyncGenerator[wire.GenerateResponse, None]]) -> None:
        self._generate = generate
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._unsent = wire.GenerateManyResponse()
        self._unsent_bytes = 0
        self._wake_writer = asyncio.Event()
        self._has_room = asyncio.Event()

    async def serve(self, requests: AsyncIterator[wire.GenerateManyRequest], context: Context) -> None:
        """Writes batches of responses until the client has closed its side and every call has ended."""
        listening = asyncio.create_task(self._listen(requests))
        listening.add_done_callback(lambda _: self._wake_writer.set())
        try:
            while not listening.done() or self._calls or self._unsent.events:
                await self._wake_writer.wait()
                self._wake_writer.clear()
                if listening.done():
                    listening.result()
                batch, self._unsent, self._unsent_bytes = self._unsent, wire.GenerateManyResponse(), 0
                self._has_room.set()
                if batch.events:
                    await context.write(batch)
        finally:
            for task in (listening, *self._calls.values()):
                task.cancel()

    async def _listen(self, requests: AsyncIterator[wire.GenerateManyRequest]) -> None:
        """Starts a call for each message that has a request. A message without one cancels its call."""
        async for message in requests:
            if not message.HasField("request"):
                if message.call in self._calls:
                    self._calls[message.call].cancel()
            elif message.call in self._calls:
                raise InvalidRequestError(f"The call {message.call} is running already.")
            else:
                self._calls[message.call] = task = asyncio.create_task(self._run_call(message.call, message.request))
                task.add_done_callback(partial(self._forget, message.call))

    async def _run_call(self, call: int, request: wire.GenerateRequest) -> None:
        """Queues one call's responses, and then its end, which carries any error."""
        end = wire.CallEnd()
        try:
            async with aclosing(self._generate(request)) as responses:
                async for response in responses:
                    self._unsent.events.add(call=call, response=response)
                    self._unsent_bytes += response.ByteSize()
                    self._wake_writer.set()
                    while self._unsent_bytes >= _MAX_UNSENT_BYTES:
                        self._has_room.clear()
                        await self._has_room.wait()
        except Exception as error:
            end = end_from_error(error)
        self._unsent.events.add(call=call, end=end)

    def _forget(self, call: int, _: object) -> None:
        del self._calls[call]
        self._wake_writer.set()
