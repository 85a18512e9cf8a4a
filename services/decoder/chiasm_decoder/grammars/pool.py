"""The decoder's grammar workers. One holds each compiled grammar, and each request runs in a fork of that one."""

import asyncio
import hashlib
import pickle
from collections import OrderedDict
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from chiasm.errors import InvalidRequestError
from chiasm.isolation.fork_server import ForkServer
from chiasm.isolation.workers import Worker, WorkerGroup, WorkerLimits
from chiasm.settings import DecoderOptions
from chiasm.system.resources import MIB
from chiasm_decoder import metrics
from chiasm_decoder.grammars.builder import GrammarSpec
from chiasm_decoder.grammars.matcher import GrammarMatcher, MatcherInput, MatcherState
from chiasm_decoder.tokenizer.tokenizer import Vocabulary

_MAX_CACHED = 16
_MAX_COMPILING = 32


class _Compiled(NamedTuple):
    worker: Worker[GrammarMatcher]
    first_bitmask: bytes


@dataclass
class _Entry:
    compiling: asyncio.Task[_Compiled]
    users: int = 0

    @property
    def worker(self) -> Worker[GrammarMatcher] | None:
        has_result = self.compiling.done() and not self.compiling.cancelled() and not self.compiling.exception()
        return self.compiling.result().worker if has_result else None

    @property
    def is_usable(self) -> bool:
        return self.worker.connection.is_open if self.worker else not self.compiling.done()

    def close(self) -> None:
        self.compiling.cancel()
        if self.worker:
            self.worker.close()


@dataclass(frozen=True)
class RequestGrammar:
    """One request's grammar, with the state of each of its choices."""

    worker: Worker[GrammarMatcher]
    first_bitmask: bytes
    param: str

    async def advance(self, inputs: Mapping[int, MatcherInput]) -> dict[int, MatcherState]:
        self.worker.used_seconds = 0  # the time limit is for each step
        with _blaming(self.param):
            return await self.worker.call(GrammarMatcher.advance, inputs)


class GrammarPool:
    """Compiled grammars are cached by tenant. Requests for one that is being compiled share that work."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], options: DecoderOptions) -> None:
        def group(activity: str) -> WorkerGroup:
            seconds, memory = options.grammar_timeout, options.grammar_memory_mib * MIB // 2
            return WorkerGroup(WorkerLimits(activity, seconds, "--grammar-timeout", memory, "--grammar-memory-mib"))

        # Pickled now, because that holds the GIL, and the server starts only with the first grammar.
        self._server = ForkServer(GrammarMatcher, pickle.dumps(vocabulary), end_tokens) if end_tokens else None
        self._compilers, self._matchers = group("Compiling the schema"), group("Enforcing the schema")
        self._compile_places = asyncio.Semaphore(_MAX_COMPILING)
        self._request_places = asyncio.Semaphore(options.max_num_seqs)  # so that a queued request has no process
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()  # the least recently used first

    async def check(self, spec: GrammarSpec, cache_salt: str) -> None:
        """Raises if the grammar cannot be enforced."""
        async with self._compiled(spec, cache_salt):
            pass

    @asynccontextmanager
    async def open(self, spec: GrammarSpec, cache_salt: str) -> AsyncIterator[RequestGrammar]:
        """A request takes a place once its grammar is compiled, and keeps no worker alive while it waits for one."""
        async with AsyncExitStack() as held:
            async with self._compiled(spec, cache_salt) as compiled:
                worker = None
                if not self._request_places.locked():
                    await held.enter_async_context(self._request_places)
                    worker = await self._matchers.fork(compiled.worker)
            if worker is None:
                await held.enter_async_context(self._request_places)
                async with self._compiled(spec, cache_salt) as compiled:
                    worker = await self._matchers.fork(compiled.worker)
            held.callback(worker.close)
            yield RequestGrammar(worker, compiled.first_bitmask, spec.param)

    def close(self) -> None:
        while self._entries:
            self._entries.popitem()[1].close()
        if self._server:
            self._server.close()

    @asynccontextmanager
    async def _compiled(self, spec: GrammarSpec, cache_salt: str) -> AsyncIterator[_Compiled]:
        """The worker stays alive inside the block. A compile is killed when the last request that wants it leaves."""
        key = hashlib.sha256(cache_salt.encode()).digest() + spec.digest
        entry = self._entries.get(key)
        if entry is None or not entry.is_usable:
            if entry:
                entry.close()
            entry = self._entries[key] = _Entry(asyncio.create_task(self._compile(spec)))
        self._entries.move_to_end(key)
        entry.users += 1
        try:
            yield await asyncio.shield(entry.compiling)
        finally:
            entry.users -= 1
            self._evict()

    async def _compile(self, spec: GrammarSpec) -> _Compiled:
        if self._server is None:
            problem = f"{spec.param} cannot be enforced: this model has no end token."
            raise InvalidRequestError(problem, param=spec.param)
        async with self._compile_places:
            metrics.GRAMMAR_COMPILES.inc()
            worker = await self._compilers.fork(self._server)
            with _blaming(spec.param):
                return _Compiled(worker, await worker.call(GrammarMatcher.compile, spec))

    def _evict(self) -> None:
        """Keeps the most recent of the unused grammars, in up to a quarter of the compilers' memory."""
        places, room = _MAX_CACHED, self._compilers.limits.memory // 4
        for key, entry in reversed(list(self._entries.items())):
            if entry.users:
                continue
            if entry.worker and places and entry.worker.used_bytes <= room:
                places, room = places - 1, room - entry.worker.used_bytes
            else:
                self._entries.pop(key).close()


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    """Names the request's field in an error about a worker's limits."""
    try:
        yield
    except InvalidRequestError as error:
        if error.param:
            raise
        raise InvalidRequestError(f"{param} cannot be enforced. {error}", param=param) from error
