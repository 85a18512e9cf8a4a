"""Helpers for running work concurrently, and off the event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from chiasm.system.cpu_share import working_beside_model

_Result = TypeVar("_Result")

_LARGE_BYTES = 64 * 1024
_LARGE_INPUT_THREAD = ThreadPoolExecutor(1, "large-input")


async def gather_or_cancel(work: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Like `asyncio.gather`, but the first failure cancels the rest. Unlike a task group, it is raised unwrapped."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


async def run_in_thread(input_bytes: int, work: Callable[[], _Result]) -> _Result:
    """Runs `work`, whose cost grows with the size of a client's input, in a thread.

    If the caller is cancelled before the work starts, it never runs. Large inputs queue for one dedicated thread, so
    they never delay a small one, and at most one of them competes with running streams for the GIL.
    """
    if input_bytes <= _LARGE_BYTES:
        return await asyncio.to_thread(work)
    return await asyncio.wrap_future(_LARGE_INPUT_THREAD.submit(working_beside_model()(work)))
