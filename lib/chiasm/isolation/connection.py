"""A service's end of the socket to a fork server or a worker. `worker_main` describes the messages."""

import asyncio
import pickle
import socket
from types import SimpleNamespace
from typing import Any

from chiasm.isolation.worker_main import LENGTH

_PROTOCOL = 4  # the newest pickle protocol that writes only `bytes` objects


class Connection:
    """An asynchronous connection to one process. Its methods raise ConnectionError once that process has died."""

    def __init__(self, own: socket.socket) -> None:
        own.setblocking(False)
        self._socket = own

    @property
    def is_open(self) -> bool:
        try:
            return self._socket.recv(1, socket.MSG_PEEK) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    async def exchange(self, message: object) -> Any:
        """Sends a message and returns the reply. After a cancellation, the connection can only be closed."""
        pieces: list[bytes] = []  # a pickler passes large byte strings on without copying them
        pickle.dump(message, SimpleNamespace(write=pieces.append), _PROTOCOL)
        pieces[0] = LENGTH.pack(sum(map(len, pieces))) + pieces[0]
        for piece in pieces:
            await asyncio.get_running_loop().sock_sendall(self._socket, piece)
        return await self._receive()

    async def fork(self, max_bytes: int) -> "tuple[Connection, int]":
        """Asks the process to fork. Returns a connection to the child, which may allocate `max_bytes`, and its PID."""
        ours, theirs = socket.socketpair()
        child = Connection(ours)
        try:
            with theirs:
                socket.send_fds(self._socket, [LENGTH.pack(max_bytes)], [theirs.fileno()])
            return child, await child._receive()
        except BaseException:
            child.close()
            raise

    def close(self) -> None:
        self._socket.close()

    async def _receive(self) -> Any:
        [length] = LENGTH.unpack(await self._read(LENGTH.size))
        return pickle.loads(await self._read(length))

    async def _read(self, length: int) -> bytearray:
        data = bytearray(length)
        rest = memoryview(data)
        while rest:
            if not (count := await asyncio.get_running_loop().sock_recv_into(self._socket, rest)):
                raise ConnectionResetError
            rest = rest[count:]
        return data
