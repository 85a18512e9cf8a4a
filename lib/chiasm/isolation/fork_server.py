"""Manages the process that workers are forked from. A service cannot fork itself: it has threads, and maybe a GPU."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from typing import Generic, TypeVar

from chiasm.isolation import worker_main
from chiasm.isolation.connection import Connection

Target = TypeVar("Target")

_NO_THREADS = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


class ForkServer(Generic[Target]):
    """A fork server that starts on first use, and restarts if it has died. It and its workers exit with the service."""

    def __init__(self, build: Callable[..., Target], *arguments: object) -> None:
        """`build(*arguments)` runs in the server, and every worker starts with a copy of its result."""
        self._recipe = (build, arguments)
        self._starting: asyncio.Task[Connection] | None = None

    async def connect(self) -> Connection:
        if self._starting is None or self._has_died(self._starting):
            self._starting = asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    def close(self) -> None:
        starting = self._starting
        if starting is None:
            return
        if not starting.done():
            starting.cancel()
        elif not self._has_died(starting):
            starting.result().close()

    @staticmethod
    def _has_died(starting: asyncio.Task[Connection]) -> bool:
        if not starting.done():
            return False
        if starting.cancelled() or starting.exception():
            return True
        return not starting.result().is_open

    async def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        connection = Connection(ours)
        try:
            with theirs:
                # Popen uses vfork. The event loop's own subprocess call would copy the page tables of a whole model.
                self._process = subprocess.Popen(  # noqa: ASYNC220
                    [sys.executable, "-P", "-m", worker_main.__name__, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    env=os.environ | _NO_THREADS,
                    process_group=0,
                )
            await connection.exchange(self._recipe)
        except BaseException:
            connection.close()
            raise
        return connection
