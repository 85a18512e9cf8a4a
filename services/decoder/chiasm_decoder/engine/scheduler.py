"""Decides which tokens each step computes, and who gives way when blocks run out. It holds no tensors.

Decoding goes first, then chunks of prompts by priority. Within one priority, steps take the oldest prompt first and
the shortest first in turn, so neither long nor short ones starve. A sequence is admitted with blocks for all its
tokens so far, so only decoding can run out of them. A sequence that waits for embeddings holds up no other:
its request leaves the queue until the next unit arrives, and it is the first to lose its blocks.

A step looks only at the running sequences and at the head of the queue, so its cost does not grow with the queue.
"""

from bisect import insort
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from chiasm_decoder.engine.block_pool import BlockPool
from chiasm_decoder.engine.embedding_store import EmbeddingStore
from chiasm_decoder.engine.request_queue import RequestQueue
from chiasm_decoder.engine.sequence import Sequence
from chiasm_decoder.request import Embedding, Request, Span, Unit

_UNRATIONED_CHOICES = 4


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    samples: bool  # it reaches the last token, so the step gives a new one


@dataclass
class Step:
    chunks: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    prefill_tokens: int = 0
    wanted: dict[Request, list[Unit]] = field(default_factory=dict)  # to ask of the encoders now


@dataclass
class _Group:
    """The unfinished sequences of one request."""

    sequences: set[Sequence]
    waiting: deque[Sequence]  # those with no blocks, by choice
    unprefilled: set[Sequence]  # those that have not got past the prompt, and so may need its embeddings


class Scheduler:
    """Every request must fit in the pool alone: the first in rank can then always go on."""

    def __init__(
        self, blocks: int, block_size: int, max_sequences: int, max_tokens: int, max_embedding_bytes: int
    ) -> None:
        self.pool = BlockPool(blocks)
        self.embeddings = EmbeddingStore(max_embedding_bytes)
        self.running: list[Sequence] = []  # in order of rank
        self.preemptions = 0
        self._block_size = block_size
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._groups: dict[Request, _Group] = {}
        self._queue = RequestQueue()  # requests with a waiting sequence, unless that waits for an embedding
        self._few_choices_queue = RequestQueue()  # those of them whose choices never sit out a step
        self._arrivals = count()
        self._step = Step()
        self._is_turn_of_shortest = False

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence.request in self._groups and sequence in self._groups[sequence.request].sequences

    def waiting_counts(self) -> dict[Request, int]:
        """How many sequences of each request have no blocks. Any thread may call it."""
        return {request: len(group.waiting) for request, group in self._groups.copy().items()}

    def add(self, request: Request) -> list[Sequence]:
        request.arrival = next(self._arrivals)
        sequences = [Sequence(request, choice, self._block_size) for choice in sorted(request.choices)]
        self._groups[request] = _Group(set(sequences), deque(sequences), set(sequences))
        # Asked for now, so that encoding overlaps the wait for blocks.
        if not (request.prompt.spans and self.embeddings.enqueue(request, self._needed_spans(request))):
            self._enqueue(request)
        return sequences

    def remove(self, *sequences: Sequence) -> None:
        """For sequences that have finished or are cancelled. A second call does nothing."""
        for sequence in filter(self.__contains__, sequences):
            request, group = sequence.request, self._groups[sequence.request]
            group.sequences.remove(sequence)
            (self.running if sequence.blocks else group.waiting).remove(sequence)
            self._release(sequence)
            self._mark_prefilled(sequence)
            if not group.waiting:
                self._dequeue(request)
            if not group.sequences:
                self.embeddings.release(request)
                del self._groups[request]

    def supply(self, request: Request, unit: Unit, embedding: Embedding) -> None:
        if request in self._groups:
            self.embeddings.put(request, unit, embedding)
            self._enqueue(request)

    def hold(self, sequence: Sequence) -> None:
        """For a sequence whose token mask came too late to sample. Its last token is computed again with the mask."""
        sequence.is_held = True
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)

    def discard_cache(self) -> None:
        """After a step that failed, whose blocks were published but perhaps never written."""
        for sequence in list(self.running):
            self._preempt(sequence)
        self.pool.forget_prefixes()

    def schedule(self, prefill_beside_decoding: int) -> Step:
        """The caller must run the steps in order, and append each sampled token, or a stand-in, before the next."""
        step = self._step
        self._grant_embeddings()
        decoding = [each for each in self.running if each.is_decoding and not each.is_held]
        resting = _resting_choices(decoding, prefill_beside_decoding)
        for sequence in decoding:
            if sequence.blocks and sequence not in resting and self._has_room(self._max_tokens):
                self._decode(sequence)
        limit = min(self._max_tokens, step.tokens + prefill_beside_decoding) if step.chunks else self._max_tokens
        self._take_prompts(limit, resting)
        if not step.chunks:  # the engine is about to rest, and a request may just have lost its cached prefix
            self._grant_embeddings()
        self._step = Step()
        return step

    def _grant_embeddings(self) -> None:
        for request, units in self.embeddings.grant(self._needed_spans):
            if units:
                self._step.wanted.setdefault(request, []).extend(units)
            self._enqueue(request)

    def _needed_spans(self, request: Request) -> Iterator[Span]:
        """Those that the prefix cache does not cover for the request's next sequence."""
        waiting, end = self._groups[request].waiting, len(request.prompt.token_ids)
        start = len(self._cached_blocks(waiting[0])) * self._block_size if waiting else end
        return request.prompt.spans_within(start, end)

    def _enqueue(self, request: Request) -> None:
        if self._groups[request].waiting:
            self._queue.add(request, len(request.prompt.token_ids))
            if len(request.choices) <= _UNRATIONED_CHOICES:
                self._few_choices_queue.add(request, len(request.prompt.token_ids))

    def _dequeue(self, request: Request) -> None:
        self._queue.discard(request)
        self._few_choices_queue.discard(request)

    def _take_prompts(self, limit: int, resting: set[Sequence]) -> None:
        """Merges the running sequences that have tokens left with the queue, in the order whose turn it is."""
        by_length = self._is_turn_of_shortest
        order = _by_length if by_length else _by_rank
        served = {chunk.sequence for chunk in self._step.chunks} | resting
        running = deque(sorted((each for each in self.running if each not in served), key=order))
        places = self._max_sequences - sum(each.is_held for each in running)
        is_admitting = True
        while self._has_room(limit):
            # The places of resting choices go to ordinary requests, or two with n=128 would keep all others out.
            queue = self._queue if len(self._step.chunks) < places - len(resting) else self._few_choices_queue
            head = queue.first(by_size=by_length) if is_admitting and len(self._step.chunks) < places else None
            if head and not (running and order(running[0]) < order(self._groups[head].waiting[0])):
                sequence = self._groups[head].waiting[0]
                is_admitting = self._offer_blocks(sequence)
            elif running:
                sequence = running.popleft()
            else:
                break
            if sequence.blocks and not sequence.is_held and sequence not in served:
                served.add(sequence)
                self._prefill(sequence, limit)
        # While an older sequence waits for blocks, shorter ones must not take each that comes free.
        if by_length or self._step.prefill_tokens:
            self._is_turn_of_shortest = not by_length and is_admitting
        if by_length and not self._step.prefill_tokens:  # an empty step would let the engine rest
            self._take_prompts(limit, resting)

    def _has_room(self, limit: int) -> bool:
        return self._step.tokens < limit and len(self._step.chunks) < self._max_sequences

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """What the cache has beyond `computed`. The last token is always computed, for its logits."""
        indices = range(sequence.computed // self._block_size, (len(sequence.tokens) - 1) // self._block_size)
        return self.pool.find(map(sequence.block_hash, indices))

    def _offer_blocks(self, sequence: Sequence) -> bool:
        """Admits a sequence, or takes its request out of the queue until an embedding arrives.

        Returns False if it lacks only blocks. Nobody behind it may then be admitted, or it could starve.
        """
        request, group = sequence.request, self._groups[sequence.request]
        cached = self._cached_blocks(sequence)
        start = len(cached) * self._block_size
        end = sequence.ready_until(start)
        if end == len(sequence.tokens):
            return self._admit(sequence, cached, may_evict=True)
        lacks_grant = self.embeddings.enqueue(request, request.prompt.spans_within(start, len(sequence.tokens)))
        # One choice prefills what has arrived, and the others find that in the cache.
        may_begin = end > start and len(group.waiting) == len(group.sequences) and not lacks_grant
        if may_begin and len(self.running) < self._max_sequences:
            self._admit(sequence, cached, may_evict=False)
        self._dequeue(request)
        return True

    def _admit(self, sequence: Sequence, cached: list[int], may_evict: bool) -> bool:
        fresh = -(-len(sequence.tokens) // self._block_size) - len(cached)

        def missing() -> int:
            return fresh + sum(not self.pool.holders[block] for block in cached) - self.pool.free

        stalled = self._stalled() if may_evict and missing() > 0 else []
        holds = Counter(block for each in stalled for block in each.blocks)
        # Nobody is evicted in vain, or stalled sequences would take turns to come back, and never all be away.
        if missing() > len({block for block in holds if holds[block] == self.pool.holders[block]}.difference(cached)):
            return False
        while missing() > 0:
            self._preempt(stalled.pop())
        sequence.blocks = [self.pool.share(block) for block in cached]
        sequence.blocks += [self.pool.take() for _ in range(fresh)]
        self._skip_to(sequence, len(cached) * self._block_size)
        waiting = self._groups[sequence.request].waiting
        waiting.remove(sequence)
        if not waiting:
            self._dequeue(sequence.request)
        insort(self.running, sequence, key=_by_rank)
        return True

    def _prefill(self, sequence: Sequence, limit: int) -> None:
        # Another choice, or a request with the same start, may have got further meanwhile.
        for index, block in enumerate(self._cached_blocks(sequence), sequence.computed // self._block_size):
            own, sequence.blocks[index] = sequence.blocks[index], self.pool.share(block)
            self.pool.release([own])
            self._skip_to(sequence, (index + 1) * self._block_size)
        end = min(sequence.ready_until(sequence.computed), sequence.computed + limit - self._step.tokens)
        if end > sequence.computed:
            self._step.prefill_tokens += end - sequence.computed
            self._compute(sequence, end)
            if end >= sequence.prompt_length:
                self._mark_prefilled(sequence)

    def _mark_prefilled(self, sequence: Sequence) -> None:
        """Embeddings are evicted only as a step is scheduled, so the one that is being scheduled can still use them."""
        unprefilled = self._groups[sequence.request].unprefilled
        unprefilled.discard(sequence)
        if not unprefilled:
            self.embeddings.unpin(sequence.request)

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        if not sequence.generated:  # its own work, found again after a preemption, is no hit
            sequence.cached_tokens += max(0, position - max(sequence.computed, sequence.furthest))
        sequence.computed = position
        if position >= sequence.prompt_length:
            self._mark_prefilled(sequence)

    def _compute(self, sequence: Sequence, end: int) -> None:
        start, sequence.computed = sequence.computed, end
        self._step.chunks.append(Chunk(sequence, start, end, end == len(sequence.tokens)))
        self._step.tokens += end - start
        # Published at once: a layer stores all rows before any attends, so this very step may share them.
        # A block that ends in a stand-in has no name yet, and waits for the next step.
        known = min(end, len(sequence.tokens) - sequence.awaits_token)
        for index in range(max(0, start - 1) // self._block_size, known // self._block_size):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _decode(self, sequence: Sequence) -> None:
        """Finds a block for the next token and schedules it, unless the sequence itself has to give way."""
        while len(sequence.tokens) > len(sequence.blocks) * self._block_size:
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
            else:
                self._preempt((self._stalled() or self.running)[-1])
                if not sequence.blocks:
                    return
        self._compute(sequence, sequence.computed + 1)

    def _stalled(self) -> list[Sequence]:
        computing = {chunk.sequence for chunk in self._step.chunks}
        return [
            each for each in self.running if each not in computing and each.ready_until(each.computed) == each.computed
        ]

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.running.remove(sequence)
        group = self._groups[sequence.request]
        insort(group.waiting, sequence, key=_by_rank)
        group.unprefilled.add(sequence)
        self.embeddings.pin(sequence.request)
        self._enqueue(sequence.request)
        sequence.furthest = max(sequence.furthest, sequence.computed)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0


def _resting_choices(decoding: list[Sequence], budget: int) -> set[Sequence]:
    """Those that sit out a step, so that a request with many choices does not slow the streams beside it.

    Each request decodes its first few choices. The others share `budget` rows, and those furthest behind go first.
    """
    if len(decoding) <= _UNRATIONED_CHOICES + budget or decoding[0].request is decoding[-1].request:
        return set()
    taken, rationed = Counter[Request](), []
    for sequence in sorted(decoding, key=lambda each: each.generated):
        taken[sequence.request] += 1
        if taken[sequence.request] > _UNRATIONED_CHOICES:
            rationed.append(sequence)
    return set(rationed[budget:])


def _by_rank(sequence: Sequence) -> tuple[int, ...]:
    return sequence.request.options.priority, sequence.request.arrival, sequence.choice


def _by_length(sequence: Sequence) -> tuple[int, ...]:
    priority, *age = _by_rank(sequence)
    return priority, len(sequence.tokens) - sequence.computed, *age
