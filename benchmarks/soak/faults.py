"""Kills and freezes the replicas of one `chiasm serve`. One of each role is always left whole."""

import asyncio
import random
from collections import Counter
from contextlib import suppress

import psutil

from benchmarks.side_by_side.run import Server
from chiasm.client import DecoderClient, EncoderClient
from chiasm.errors import UnavailableError

ROLES = ("decoder", "encoder")

_FREEZES = {"frozen for 2 s": 2, "frozen for 20 s": 20}  # the keepalives notice only the longer
_SETTLING_SECONDS = 1  # for its callers to find it again


def replicas(server: Server, role: str) -> dict[str, psutil.Process]:
    """By address."""
    found = {}
    for child in server.process.children() if server.process else ():
        with suppress(psutil.Error):
            if role in (words := child.cmdline()):
                [port] = [word.removeprefix("--port=") for word in words if word.startswith("--port=")]
                found[f"127.0.0.1:{port}"] = child
    return found


async def torment(
    server: Server, role: str, dice: random.Random, done: Counter[str], killed: set[psutil.Process]
) -> None:
    """Until it is cancelled. Each role's first fault is a kill."""
    fault = "killed"
    while True:
        await asyncio.sleep(dice.uniform(0.2, 1))
        address, replica = dice.choice(list(replicas(server, role).items()))
        done[f"{role}s {fault}"] += 1
        if fault in _FREEZES:
            replica.suspend()
            try:
                await asyncio.sleep(_FREEZES[fault])
            finally:
                replica.resume()
        else:
            killed.add(replica)
            replica.kill()
        await until_answering(role, address)
        await asyncio.sleep(_SETTLING_SECONDS)
        [fault] = dice.choices(["killed", *_FREEZES], (5, 4, 1))


async def note_processes(server: Server, seen: set[psutil.Process]) -> None:
    """Adds every service's process to `seen`, until it is cancelled."""
    while server.process:
        seen.update(server.process.children())
        await asyncio.sleep(0.2)


async def until_answering(role: str, address: str) -> None:
    while True:
        with suppress(UnavailableError), (DecoderClient if role == "decoder" else EncoderClient)(address) as client:
            await asyncio.to_thread(client.describe)
            return
        await asyncio.sleep(0.2)
