"""Scale from zero: tells the operator that requests are waiting for a revision's pods."""

import asyncio
import logging

import aiohttp

from chiasm.cluster.objects import Key
from chiasm.net.replica_pool import resolve

log = logging.getLogger(__name__)

_REPEAT_SECONDS = 1  # the signal is repeated, because an operator that has just started knows of no earlier one


class Activator:
    """Posts demand signals to the operator. It is an async context manager, which owns the HTTP session."""

    def __init__(self, operators: list[str]) -> None:
        self._operators = operators
        self._signals: dict[str, asyncio.Task[None]] = {}  # by URL path; each lasts for the repeat interval
        self._was_delivered = True

    async def __aenter__(self) -> None:
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2), raise_for_status=True)

    async def __aexit__(self, *_: object) -> None:
        for task in self._signals.values():
            task.cancel()
        await self._session.close()

    def signal_demand(self, resource: Key, revision: str, role: str) -> None:
        """Asks for pods of a revision's role. The first signal is sent at once, and repeats at most once a second."""
        path = f"/demand/{resource.namespace}/{resource.name}/{revision}/{role}"
        if path not in self._signals:
            self._signals[path] = asyncio.create_task(self._send(path))
            self._signals[path].add_done_callback(lambda _: self._signals.pop(path))

    async def _send(self, path: str) -> None:
        # Every replica of the operator is told, because any of them may be the leader.
        addresses = [address for name in self._operators for address in await resolve(name)]
        results = await asyncio.gather(*(self._post(f"http://{address}{path}") for address in addresses))
        is_delivered = any(results)
        if self._was_delivered and not is_delivered:
            log.warning(
                "Cannot reach any operator to scale a model up from zero (--operator-address %s)", self._operators
            )
        self._was_delivered = is_delivered
        await asyncio.sleep(_REPEAT_SECONDS)

    async def _post(self, url: str) -> bool:
        try:
            async with self._session.post(url):
                return True
        except (aiohttp.ClientError, TimeoutError):
            return False
