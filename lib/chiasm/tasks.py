"""Work done side by side."""

import asyncio
from collections.abc import Awaitable, Iterable
from typing import TypeVar

_Result = TypeVar("_Result")


async def gather_or_cancel(work: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """Like `asyncio.gather`, but the first failure cancels the rest. Unlike a task group, it raises that failure."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
