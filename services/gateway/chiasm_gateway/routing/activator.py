"""Tells the operator that requests are waiting for a revision."""

import asyncio
import logging

import aiohttp

from chiasm.cluster.objects import Key
from chiasm.net.replica_pool import resolve

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 1  # an operator that has just started knows nothing of earlier demand


class Demand:
    def __init__(self, operators: list[str]) -> None:
        self._operators = operators
        self._telling: dict[str, asyncio.Task[None]] = {}
        self._was_heard = True

    async def __aenter__(self) -> None:
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2), raise_for_status=True)

    async def __aexit__(self, *_: object) -> None:
        for task in self._telling.values():
            task.cancel()
        await self._session.close()

    def tell(self, resource: Key, revision: str, role: str) -> None:
        """At once, and then no more than once a second."""
        path = f"/demand/{resource.namespace}/{resource.name}/{revision}/{role}"
        if path not in self._telling:
            self._telling[path] = asyncio.create_task(self._tell(path))
            self._telling[path].add_done_callback(lambda _: self._telling.pop(path))

    async def _tell(self, path: str) -> None:
        # Every replica is told, because any may be the leader.
        addresses = [address for name in self._operators for address in await resolve(name)]
        is_heard = any(await asyncio.gather(*(self._post(f"http://{address}{path}") for address in addresses)))
        if self._was_heard and not is_heard:
            log.warning("No operator can be told to wake a model (--operator-address %s)", self._operators)
        self._was_heard = is_heard
        await asyncio.sleep(_REPEAT_SECONDS)

    async def _post(self, url: str) -> bool:
        try:
            async with self._session.post(url):
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False
