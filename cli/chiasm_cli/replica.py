"""One child process of `chiasm serve`, restarted whenever it dies."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress

from chiasm.cores import SEAT_VARIABLE
from chiasm.errors import StartupError
from chiasm.settings import API_KEY_VARIABLE, Settings
from chiasm_cli import lifeline
from chiasm_cli.flags import to_flags

log = logging.getLogger(__name__)

_STOP_SECONDS = 4
_LONGEST_RESTART_DELAY = 30


class Replica:
    def __init__(self, role: str, name: str, settings: Settings, seat: tuple[int, int] | None = None) -> None:
        """`seat` is the descriptor of the table in `chiasm.cores`, and a place in it."""
        self.was_ready = asyncio.Event()
        self._name = name
        # -P keeps the user's working directory out of the import path.
        self._command = [sys.executable, "-P", "-m", "chiasm_cli", role, *to_flags(settings)]
        self._keys = {API_KEY_VARIABLE: " ".join(keys)} if (keys := getattr(settings, "api_key", None)) else {}
        self._seat = seat

    async def keep_running(self) -> None:
        """Fails only if the very first start does. Cancelling it stops the process."""
        delay = 0
        while True:
            became_ready, reason = await self._run_once()
            if not self.was_ready.is_set():
                raise StartupError(reason)
            delay = 0 if became_ready else min(2 * delay + 1, _LONGEST_RESTART_DELAY)
            log.warning("%s Restarting it.", reason)
            await asyncio.sleep(delay)

    async def _run_once(self) -> tuple[bool, str]:
        ours, theirs = socket.socketpair()
        environment = os.environ | self._keys | {lifeline.VARIABLE: f"{theirs.fileno()}:{self._name}"}
        if self._seat:
            environment[SEAT_VARIABLE] = ":".join(map(str, self._seat))
        reader, writer = await asyncio.open_connection(sock=ours)
        with theirs:
            # A session of its own, so that Ctrl-C reaches the supervisor alone and is not taken for a crash.
            process = await asyncio.create_subprocess_exec(
                *self._command,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *(self._seat or ())[:1]],
                start_new_session=True,
            )
        became_ready = False
        try:
            said = await reader.read(1)
            if became_ready := said == lifeline.READY:
                self.was_ready.set()
            said += await reader.read()
            code = await process.wait()
            return became_ready, said.decode().strip() or f"The {self._name} {_describe_exit(code)}."
        finally:
            await _stop(process, _STOP_SECONDS if became_ready else 0)
            writer.close()
            if self._seat:
                os.pwrite(self._seat[0], b"\0", self._seat[1])  # it may have died with its flag raised


async def _stop(process: asyncio.subprocess.Process, patience: float) -> None:
    with suppress(ProcessLookupError):
        process.terminate()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), patience)
        process.kill()
    await process.wait()


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out"
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
