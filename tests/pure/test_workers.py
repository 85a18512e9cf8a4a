"""Worker processes, with an object in them that crashes, spins and allocates on demand."""

import asyncio
import os
from pathlib import Path

import psutil
import pytest

from chiasm.errors import InvalidRequestError, UnavailableError
from chiasm.isolation.fork_server import ForkServer
from chiasm.isolation.workers import WorkerGroup, WorkerLimits
from chiasm.system.resources import MIB
from tests.support.misbehaving import Misbehaving
from tests.support.processes import all_gone, wait_until


@pytest.fixture
async def server(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), os.pathsep)
    server = ForkServer(Misbehaving)
    yield server
    server.close()


def group(seconds=100):
    return WorkerGroup(WorkerLimits("The job", seconds, "--seconds", 100 * MIB, "--memory"))


async def process_of(worker):
    return psutil.Process(await worker.call(Misbehaving.pid))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((Misbehaving.crash,), "crashed its library"),
        ((Misbehaving.spin, 1000), r"more than 0.2 seconds \(--seconds\)"),
        ((Misbehaving.hang,), r"more than 0.2 seconds \(--seconds\)"),
        ((Misbehaving.allocate, 120), "more memory than --memory"),
        ((Misbehaving.allocate_at_once, 4000), "more memory than --memory"),
    ],
)
async def test_a_worker_fails_alone(server, call, cause):
    workers = group(0.2 if "seconds" in cause else 100)
    failing, neighbour = await workers.fork(server), await workers.fork(server)
    process = await process_of(failing)
    with pytest.raises(InvalidRequestError, match=cause):
        await failing.call(*call)
    assert await neighbour.call(Misbehaving.echo, 1) == 1
    assert workers.workers == {neighbour}
    wait_until(lambda: not process.is_running())


@pytest.mark.parametrize("delay", [0, 0.01, 0.3])
async def test_cancelling_a_call_kills_its_process(server, delay):
    worker = await group().fork(server)
    process = await process_of(worker)
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(delay):
            await worker.call(Misbehaving.spin, 1000)
    wait_until(lambda: not process.is_running())


async def test_endless_calls_hold_up_neither_a_quick_one_nor_one_that_is_stopped_between_turns(server):
    workers, large = group(), os.urandom(80 * MIB)
    endless = [asyncio.create_task((await workers.fork(server)).call(Misbehaving.spin, 1000)) for _ in range(4)]
    worker = await workers.fork(server, reserved=300 * MIB)
    assert await worker.call(Misbehaving.echo, large) == large
    await worker.call(Misbehaving.spin, 0.1)
    assert all(task.cancel() for task in endless)
    await asyncio.wait(endless)


async def test_workers_that_are_too_large_only_together_are_refused_as_overload(server):
    workers = group()
    first, second, third = [await workers.fork(server) for _ in range(3)]
    await first.call(Misbehaving.allocate, 42)
    await second.call(Misbehaving.allocate, 35)
    await third.call(Misbehaving.allocate, 30)
    with pytest.raises(UnavailableError, match="too many requests"):
        await first.call(Misbehaving.pid)


async def test_a_fork_of_a_worker_has_its_state_and_outlives_it(server):
    workers = group()
    parent = await workers.fork(server)
    await parent.call(Misbehaving.allocate, 2)
    child = await workers.fork(parent)
    parent.close()
    assert await child.call(Misbehaving.allocate, 1) == 3


async def test_a_server_is_started_again_and_takes_its_busy_workers_with_it_when_closed(server):
    workers = group()
    first = (await process_of(await workers.fork(server))).parent()
    first.kill()
    wait_until(lambda: all_gone([first]))
    worker = await workers.fork(server)
    process = await process_of(worker)
    spinning = asyncio.create_task(worker.call(Misbehaving.spin, 1000))
    await asyncio.sleep(0.1)
    server.close()
    with pytest.raises(InvalidRequestError):
        await spinning
    wait_until(lambda: all_gone([process]))
