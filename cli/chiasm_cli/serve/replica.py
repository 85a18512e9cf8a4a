"""The child processes of `chiasm serve` and `chiasm pair`, each restarted whenever it dies or freezes."""

import asyncio
import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

import psutil

from chiasm.errors import StartupError
from chiasm.settings import API_KEY_VARIABLE, Listener
from chiasm.system.cpu_share import SEAT_VARIABLE
from chiasm_cli.flags import command_line
from chiasm_cli.serve import supervisor_channel

log = logging.getLogger(__name__)

_EXIT_SECONDS = 2
_LONGEST_RESTART_DELAY = 30
_FROZEN_SECONDS = 30  # with no heartbeat; half of --resume-timeout, so that its answers can still go on

_Settings = TypeVar("_Settings", bound=Listener)


def derive(settings: Listener, kind: type[_Settings], **changes: Any) -> _Settings:
    """A child's settings: those that it has in common with its parent."""
    return kind(**settings.model_dump(include=set(kind.model_fields)) | changes)


def next_metrics_port(settings: Listener, steps: int) -> int | None:
    if settings.metrics_port and settings.metrics_port + steps >= 2**16:
        raise StartupError("--metrics-port must leave room for each further process to take the next port.")
    return settings.metrics_port and settings.metrics_port + steps


class Replica:
    def __init__(self, role: str, name: str, settings: Listener, seat: tuple[int, int] | None = None) -> None:
        """`seat` is the descriptor of the table in `chiasm.system.cpu_share`, and a place in it."""
        self.was_ready = asyncio.Event()
        self._name = name
        # -P keeps the user's working directory out of the import path.
        self._command = [sys.executable, "-P", "-m", "chiasm_cli", role, *command_line(settings)]
        self._keys = {API_KEY_VARIABLE: " ".join(keys)} if (keys := getattr(settings, "api_key", None)) else {}
        self._seat = seat
        self._patience = settings.shutdown_delay + settings.shutdown_timeout + _EXIT_SECONDS

    async def keep_running(self, after: "list[Replica]", interrupted: asyncio.Future[None]) -> None:
        """Fails only if the very first start does. Cancelled, it lets the process drain until `interrupted`."""
        for other in after:
            await other.was_ready.wait()
        delay = 0
        while True:
            became_ready, reason = await self._run_once(interrupted)
            if not self.was_ready.is_set():
                raise StartupError(reason)
            delay = 0 if became_ready else min(2 * delay + 1, _LONGEST_RESTART_DELAY)
            log.warning("%s Restarting it.", reason)
            await asyncio.sleep(delay)

    async def _run_once(self, interrupted: asyncio.Future[None]) -> tuple[bool, str]:
        ours, theirs = socket.socketpair()
        environment = os.environ | self._keys | {supervisor_channel.VARIABLE: f"{theirs.fileno()}:{self._name}"}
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
        became_ready, said, silent_seconds = False, b"", 0
        try:
            while not reader.at_eof():
                try:
                    async with asyncio.timeout(1):
                        said += await reader.read(2**16)
                except TimeoutError:  # counted and not timed, so that a pause of the whole machine is nobody's fault
                    silent_seconds = silent_seconds + 1 if became_ready or _is_stopped(process) else 0
                    if silent_seconds < _FROZEN_SECONDS:
                        continue
                    process.kill()
                    return became_ready, f"The {self._name} was frozen for {_FROZEN_SECONDS} seconds, and is killed."
                if said.startswith(supervisor_channel.HEARTBEAT):
                    became_ready, said, silent_seconds = True, said.lstrip(supervisor_channel.HEARTBEAT), 0
                    self.was_ready.set()
            code = await process.wait()
            return became_ready, said.decode().strip() or f"The {self._name} {_describe_exit(code)}."
        finally:
            with suppress(ProcessLookupError):
                if became_ready:
                    await _ask_to_stop(process, self._patience, interrupted)
                process.kill()
            await process.wait()
            writer.close()
            if self._seat:
                os.pwrite(self._seat[0], b"\0", self._seat[1])  # it may have died with its flag raised


async def run_until_stopped(groups: list[list[Replica]], *, one_by_one: bool) -> None:
    """Each group relies on those before it. So it is stopped first, and with `one_by_one` it waits for their start."""
    interrupted = _signalled(signal.SIGINT)
    endings = [interrupted, _signalled(signal.SIGTERM)]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup still works
        endings.append(_signalled(signal.SIGHUP))
    stages = [
        [asyncio.create_task(each.keep_running(before if one_by_one else [], interrupted)) for each in group]
        for before, group in zip([[], *groups], groups, strict=False)
    ]
    ended, _ = await asyncio.wait([*chain(endings, *stages)], return_when=asyncio.FIRST_COMPLETED)
    for stage in reversed(stages):
        for task in stage:
            task.cancel()
        await asyncio.gather(*stage, return_exceptions=True)
    ended.pop().result()


def _signalled(number: signal.Signals) -> asyncio.Future[None]:
    future = asyncio.Future[None]()
    future.get_loop().add_signal_handler(number, lambda: None if future.done() else future.set_result(None))
    return future


async def _ask_to_stop(process: asyncio.subprocess.Process, patience: float, interrupted: asyncio.Future[None]) -> None:
    exited: asyncio.Future[Any] = asyncio.ensure_future(process.wait())
    if not interrupted.done():
        process.terminate()
        await asyncio.wait([exited, interrupted], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
    if interrupted.done():
        process.send_signal(signal.SIGINT)
        await asyncio.wait([exited], timeout=_EXIT_SECONDS)


def _is_stopped(process: asyncio.subprocess.Process) -> bool:
    """While a service loads, it sends no heartbeat."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).status() == psutil.STATUS_STOPPED
    return False


def _describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, as happens when memory runs out"
    return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
