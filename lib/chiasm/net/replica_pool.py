"""A changing set of replicas: found by address or DNS name, watched, and ranked for a key."""

import asyncio
import hashlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import grpc

from chiasm.errors import ChiasmError, MismatchError, UnavailableError
from chiasm.net.rpc import dial
from chiasm.net.tls import Identity
from chiasm.system.resources import join_address

log = logging.getLogger(__name__)

PROBE_TIMEOUT = 5.0
_HEALTHY_INTERVAL = 0.5
_AILING_INTERVAL = 0.2

Stub = TypeVar("Stub")
Report = TypeVar("Report")


@dataclass(eq=False)
class Peer(Generic[Stub, Report]):
    address: str
    channel: grpc.aio.Channel
    stub: Stub
    report: Report | None = None  # from the last probe that succeeded
    problem: ChiasmError | None = None
    in_flight: int = 0  # work that this process has given it
    # On the `time.monotonic` clock: when a probe last succeeded, and when one first did after a start or a problem.
    answered_at: float = 0
    ready_since: float = 0

    @property
    def is_connected(self) -> bool:
        """False once its process is known to be gone, so that a call made now cannot reach it."""
        return self.channel.get_state() == grpc.ChannelConnectivity.READY

    @property
    def is_silent(self) -> bool:
        """Whether its probes have gone unanswered for long. A frozen process or a cut link does that, and no crash."""
        return time.monotonic() - self.answered_at > 2 * PROBE_TIMEOUT


class PeerPool(Generic[Stub, Report]):
    """`probe` asks a replica about itself; if it raises, the replica gets no work until it next succeeds."""

    def __init__(
        self,
        role: str,
        names: list[str],
        make_stub: Callable[[grpc.aio.Channel], Stub],
        probe: Callable[[Stub], Awaitable[Report]],
        tls_dir: str | None,
        interval: float = _HEALTHY_INTERVAL,
    ) -> None:
        """With no `names`, the replicas are those given to `use`."""
        self._interval = interval
        self._identity = Identity.find(tls_dir)
        self._role = role
        self._addresses: dict[str, set[str]] = {name: set() for name in names}
        self._make_stub = make_stub
        self._probe = probe
        self._peers: dict[str, Peer[Stub, Report]] = {}
        self._watchers: dict[str, asyncio.Task[None]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        if self._addresses:
            self._spawn(self._follow_names())
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @property
    def peers(self) -> list[Peer[Stub, Report]]:
        return list(self._peers.values())

    def at(self, addresses: Iterable[str]) -> list[Peer[Stub, Report]]:
        return [self._peers[address] for address in addresses]

    def use(self, addresses: set[str]) -> None:
        """A replica that is no longer among them still finishes its work."""
        for address in sorted(addresses - self._peers.keys()):
            channel = dial(address, self._identity)
            self._peers[address] = Peer(address, channel, self._make_stub(channel))
            self._watchers[address] = self._spawn(self._watch(self._peers[address]))
        for address in self._peers.keys() - addresses:
            self._watchers.pop(address).cancel()
            self._spawn(_close_when_idle(self._peers.pop(address)))

    def ready(self) -> list[Peer[Stub, Report]]:
        """The replicas that can take work; with none, raises the most telling reason."""
        if ready := [peer for peer in self.peers if peer.report is not None and peer.problem is None]:
            return ready
        for peer in self.peers:
            if peer.problem and not isinstance(peer.problem, UnavailableError):
                raise type(peer.problem)(str(peer.problem))
        raise UnavailableError(f"No {self._role} is ready at {', '.join(self._addresses)}.")

    def set_problem(self, peer: Peer[Stub, Report], problem: ChiasmError) -> None:
        is_starting = peer.report is None and isinstance(problem, UnavailableError)
        if not is_starting and type(problem) is not type(peer.problem):
            log.warning("Not using the %s at %s: %s", self._role, peer.address, problem)
        peer.problem = problem

    def _spawn(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _follow_names(self) -> None:
        while True:
            for name, known in self._addresses.items():
                self._addresses[name] = await resolve(name) or known  # a DNS outage removes nobody
            self.use(set().union(*self._addresses.values()))
            await asyncio.sleep(_HEALTHY_INTERVAL)

    async def _watch(self, peer: Peer[Stub, Report]) -> None:
        dialled_as = self._identity
        while True:
            if peer.problem and self._identity:
                self._identity = self._identity.renewed()
                if self._identity != dialled_as:  # a channel keeps its certificate, which may have expired
                    dialled_as = self._identity
                    peer.channel = dial(peer.address, dialled_as)  # the old one closes with its last call
                    peer.stub = self._make_stub(peer.channel)
            try:
                report = await self._probe(peer.stub)
                peer.answered_at = time.monotonic()
                if peer.report is None or peer.problem:
                    peer.ready_since = peer.answered_at
                peer.report, peer.problem = report, None
            except grpc.RpcError as error:
                self.set_problem(peer, _explain(error))
            except ChiasmError as error:
                self.set_problem(peer, error)
            await asyncio.sleep(_AILING_INTERVAL if peer.problem else self._interval)


def _explain(error: grpc.RpcError) -> ChiasmError:
    if "handshake failed" in (details := error.details() or "").lower():
        return MismatchError(f"The TLS handshake failed. Check --tls-dir on both sides: {details[-200:]}")
    return UnavailableError(f"It does not answer ({error.code().name}).")


def by_affinity(key: bytes, peers: Iterable[Peer[Stub, Report]]) -> list[Peer[Stub, Report]]:
    """Rendezvous order: a key keeps its favourite while other replicas come and go."""
    return sorted(peers, key=lambda peer: hashlib.sha256(key + peer.address.encode()).digest())


async def resolve(name: str) -> set[str]:
    host, _, port = name.rpartition(":")
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    # A replica with both kinds of address must not count twice.
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return {join_address(str(entry[4][0]), int(port)) for entry in found}


async def _close_when_idle(peer: Peer[Stub, Report]) -> None:
    while peer.in_flight:  # noqa: ASYNC110 (rare, and not worth an event on the request path)
        await asyncio.sleep(_HEALTHY_INTERVAL)
    await peer.channel.close()
