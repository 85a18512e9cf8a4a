"""Worker processes, and the time, memory and cores that a group of them may use."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

import psutil

from chiasm.errors import ChiasmError, InvalidRequestError, UnavailableError
from chiasm.isolation.connection import Connection
from chiasm.isolation.fork_server import ForkServer, Target
from chiasm.net.admission import OVERLOADED
from chiasm.system.cpu_share import working_beside_model
from chiasm.system.resources import usable_cores

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.05
_MEASURING_SECONDS = 0.005  # of running, after which a worker's time and memory are read
_LEAST_CPU_SHARE = 0.1
_FORK_SECONDS = 10

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class WorkerLimits:
    activity: str  # begins an error's sentence, as in "Decoding the file"
    seconds: float  # of processor time, for each worker
    seconds_flag: str
    memory: int  # in bytes, for all that the workers use beyond their reservations
    memory_flag: str


class WorkerGroup:
    """Workers that share their limits.

    A call that needs more than one time slice is slow. Slow calls take turns on half the cores, and are stopped between
    turns. So any number of them neither holds up a quick call nor takes the machine from the model.
    """

    def __init__(self, limits: WorkerLimits) -> None:
        self.limits = limits
        self.workers: set[Worker[Any]] = set()
        cores = usable_cores()
        self.quick_turns = asyncio.Semaphore(cores)
        self._slow_turns = asyncio.Semaphore(max(1, cores // 2))

    @asynccontextmanager
    async def slow_turn(self) -> AsyncIterator[None]:
        async with self._slow_turns:
            with working_beside_model():
                yield

    async def fork(self, parent: "ForkServer[Target] | Worker[Target]", reserved: int = 0) -> "Worker[Target]":
        """Starts a copy of an idle parent. `reserved` is the memory that the caller has set aside for it, in bytes."""
        try:
            source = await parent.connect() if isinstance(parent, ForkServer) else parent.connection
            async with self.quick_turns, asyncio.timeout(_FORK_SECONDS):
                # The kernel's limit counts untouched pages too, so it is only a backstop to the measured one.
                connection, pid = await source.fork(2 * (reserved + self.limits.memory))
            return Worker(self, connection, psutil.Process(pid), reserved)
        except (OSError, psutil.Error) as error:
            log.warning("A worker process could not be started: %r", error)
            raise UnavailableError(f"{self.limits.activity} needs a process, and none could be started.") from error

    def enforce_memory_limit(self) -> None:
        """Kills the workers that are furthest beyond their reservations, until the rest fit."""
        limits = self.limits
        while sum(worker.excess_bytes for worker in self.workers) > limits.memory:
            largest = max(self.workers, key=lambda worker: worker.excess_bytes)
            if largest.excess_bytes > limits.memory / 2:
                largest.close(self.out_of_memory())
            else:
                problem = f"{limits.activity} was stopped, because too many requests need memory for that at once"
                largest.close(UnavailableError(f"{problem} ({limits.memory_flag}).", code=OVERLOADED))

    def out_of_memory(self) -> InvalidRequestError:
        return InvalidRequestError(f"{self.limits.activity} needs more memory than {self.limits.memory_flag} allows.")


class Worker(Generic[Target]):
    """A process with one object in it. It takes one call at a time, and must be closed."""

    def __init__(self, group: WorkerGroup, connection: Connection, process: psutil.Process, reserved: int) -> None:
        self.connection = connection
        self.reserved = reserved
        self.used_bytes = 0  # beyond what it shares with its parent
        self.used_seconds = 0.0  # the caller may set it back
        self._group = group
        self._process = process
        self._inherited_bytes = self._private_bytes()
        self._cpu_seconds = self._unmeasured_seconds = 0.0
        self._is_slow = False
        self._reply: asyncio.Task[Any] | None = None
        self._failure: ChiasmError | None = None
        group.workers.add(self)

    @property
    def excess_bytes(self) -> int:
        return max(0, self.used_bytes - self.reserved)

    async def call(
        self,
        method: Callable[Concatenate[Target, _Arguments], _Result],
        *arguments: _Arguments.args,
        **_: _Arguments.kwargs,
    ) -> _Result:
        """Calls a method of the worker's object. Any failure closes the worker, and so does a cancellation."""
        try:
            result = await self._run((method, arguments))
        except (ConnectionError, psutil.NoSuchProcess):
            limits = self._group.limits
            log.warning("%s ended a worker process", limits.activity)
            result = InvalidRequestError(
                f"{limits.activity} crashed its library, or needs more memory than {limits.memory_flag} allows."
            )
        except BaseException:
            self.close()
            raise
        if isinstance(result, Exception):
            self.close()
            raise self._group.out_of_memory() if isinstance(result, MemoryError) else result
        return cast(_Result, result)

    def close(self, failure: ChiasmError | None = None) -> None:
        """Kills the process. The running call, and any later one, raises `failure`."""
        if self._failure:
            return
        self._failure = failure or ChiasmError("The worker process is closed.")
        self._group.workers.discard(self)
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        if self._reply and self._reply.cancel():  # the event loop must let go of the socket first
            self._reply.add_done_callback(lambda _: self.connection.close())
        else:
            self.connection.close()
            if self._reply and not self._reply.cancelled():
                self._reply.exception()  # which nobody is going to read

    async def _run(self, message: object) -> Any:
        """Returns the reply, or else the reason why the worker was closed."""
        self._reply, slices = None, 0
        while True:
            async with self._group.slow_turn() if slices or self._is_slow else self._group.quick_turns:
                if self._failure:
                    return self._failure
                if self._reply:
                    self._process.resume()
                else:
                    self._reply = asyncio.create_task(self.connection.exchange(message))
                await self._run_one_slice(self._reply)
                if self._failure:
                    return self._failure
                if self._reply.done():
                    self._is_slow = slices > 0
                    reply, self._reply = self._reply, None
                    return reply.result()
                self._process.suspend()
                slices += 1

    async def _run_one_slice(self, reply: asyncio.Task[Any]) -> None:
        started = time.monotonic()
        await asyncio.wait([reply], timeout=_SLICE_SECONDS)
        self._unmeasured_seconds += min(time.monotonic() - started, _SLICE_SECONDS)
        if self._unmeasured_seconds > _MEASURING_SECONDS and not self._failure:
            self._enforce_limits()

    def _enforce_limits(self) -> None:
        limits, cpu_seconds = self._group.limits, sum(self._process.cpu_times()[:2])
        # A busy machine is not the worker's fault. Time on the clock counts a little, for a worker that hangs.
        self.used_seconds += max(cpu_seconds - self._cpu_seconds, self._unmeasured_seconds * _LEAST_CPU_SHARE)
        self._cpu_seconds, self._unmeasured_seconds = cpu_seconds, 0
        self.used_bytes = max(0, self._private_bytes() - self._inherited_bytes)
        if self.used_seconds > limits.seconds:
            problem = f"{limits.activity} took more than {limits.seconds:g} seconds ({limits.seconds_flag})."
            self.close(InvalidRequestError(problem))
        self._group.enforce_memory_limit()

    def _private_bytes(self) -> int:
        memory = self._process.memory_info()
        return memory.rss - memory.shared
