"""Decides which tokens each step computes, and who gives way when blocks run out. It holds no tensors.

Decoding goes first, then chunks of prompts by priority. Within one priority, steps take the oldest prompt first and
the shortest first in turn, so neither long nor short ones starve. A sequence is admitted with blocks for all its
tokens so far, so only decoding can run out of them. A sequence that waits for embeddings holds up no other:
it is passed over in the queue, and is the first to lose its blocks.
"""

from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from chiasm_decoder.block_pool import BlockPool
from chiasm_decoder.sequence import Request, Sequence, Unit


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


class Scheduler:
    """Every request must fit in the pool alone: the first in rank can then always go on."""

    def __init__(self, blocks: int, block_size: int, max_sequences: int, max_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self.running: list[Sequence] = []  # both in order of rank
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self._block_size = block_size
        self._max_sequences = max_sequences
        self._max_tokens = max_tokens
        self._rank: dict[Sequence, tuple[int, int]] = {}  # priority, then arrival
        self._arrivals = count()
        self._step = Step()
        self._is_turn_of_shortest = False

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._rank

    def add(self, request: Request) -> list[Sequence]:
        sequences = [Sequence(request, choice, self._block_size) for choice in request.choices]
        for sequence in sequences:
            self._rank[sequence] = (request.options.priority, next(self._arrivals))
            insort(self.waiting, sequence, key=self._rank.__getitem__)
        self._want_units(request, len(self._cached_blocks(sequences[0])) * self._block_size)
        return sequences

    def remove(self, *sequences: Sequence) -> None:
        """For sequences that have finished or are cancelled. A second call does nothing."""
        for sequence in sequences:
            if self._rank.pop(sequence, None) is not None:
                (self.running if sequence.blocks else self.waiting).remove(sequence)
                self._release(sequence)

    def discard_cache(self) -> None:
        """After a step that failed, whose blocks were published but perhaps never written."""
        for sequence in list(self.running):
            self._preempt(sequence)
        self.pool.forget_prefixes()

    def schedule(self, prefill_beside_decoding: int) -> Step:
        """The caller must run the steps in order, and append each sampled token, or a stand-in, before the next."""
        step = self._step
        for sequence in list(self.running):
            if sequence.is_decoding and self._has_room(self._max_tokens) and self._grow(sequence):
                self._compute(sequence, sequence.computed + 1)
        decoding = {chunk.sequence for chunk in step.chunks}
        limit = min(self._max_tokens, step.tokens + prefill_beside_decoding) if decoding else self._max_tokens

        self._take_prompts([each for each in (*self.running, *self.waiting) if each not in decoding], limit)
        self._step = Step()
        return step

    def _take_prompts(self, sequences: list[Sequence], limit: int) -> None:
        sequences.sort(key=self._rank.__getitem__)
        if is_by_length := self._is_turn_of_shortest:
            sequences.sort(key=lambda each: (each.request.options.priority, len(each.tokens) - each.computed))
        is_admitting = True
        for sequence in sequences:
            if not self._has_room(limit):
                break
            if not sequence.blocks and is_admitting:
                is_admitting = self._offer_blocks(sequence)
            if sequence.blocks:
                self._prefill(sequence, limit)
        # While an older sequence waits for blocks, shorter ones must not take each that comes free.
        if is_by_length or self._step.prefill_tokens:
            self._is_turn_of_shortest = not is_by_length and is_admitting
        if is_by_length and not self._step.prefill_tokens:  # an empty step would let the engine rest
            self._take_prompts(sequences, limit)

    def _has_room(self, limit: int) -> bool:
        return self._step.tokens < limit and len(self._step.chunks) < self._max_sequences

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """What the cache has beyond `computed`. The last token is always computed, for its logits."""
        indices = range(sequence.computed // self._block_size, (len(sequence.tokens) - 1) // self._block_size)
        return self.pool.find(map(sequence.block_hash, indices))

    def _want_units(self, request: Request, start: int) -> None:
        for span in request.prompt.spans_within(start, len(request.prompt.token_ids)):
            if span.unit not in request.asked:
                request.asked.add(span.unit)
                self._step.wanted.setdefault(request, []).append(span.unit)

    def _offer_blocks(self, sequence: Sequence) -> bool:
        """Whether those behind it may be admitted. Passing one that lacks only room could starve it."""
        cached = self._cached_blocks(sequence)
        start = len(cached) * self._block_size
        self._want_units(sequence.request, start)  # more than at first, if its prefix was evicted since
        end = sequence.ready_until(start)
        is_complete = end == len(sequence.tokens)
        return end == start or self._admit(sequence, cached, may_evict=is_complete) or not is_complete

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
        self.waiting.remove(sequence)
        insort(self.running, sequence, key=self._rank.__getitem__)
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

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        if not sequence.generated:  # its own work, found again after a preemption, is no hit
            sequence.cached_tokens += max(0, position - max(sequence.computed, sequence.furthest))
        sequence.computed = position

    def _compute(self, sequence: Sequence, end: int) -> None:
        start, sequence.computed = sequence.computed, end
        self._step.chunks.append(Chunk(sequence, start, end, end == len(sequence.tokens)))
        self._step.tokens += end - start
        # Published at once: a layer stores all rows before any attends, so this very step may share them.
        # A block that ends in a stand-in has no name yet, and waits for the next step.
        known = min(end, len(sequence.tokens) - sequence.awaits_token)
        for index in range(max(0, start - 1) // self._block_size, known // self._block_size):
            self.pool.publish(sequence.blocks[index], sequence.block_hash(index))

    def _grow(self, sequence: Sequence) -> bool:
        """Find a block for the next token, unless the sequence itself has to give way."""
        while len(sequence.tokens) > len(sequence.blocks) * self._block_size:
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
            else:
                self._preempt((self._stalled() or self.running)[-1])
                if not sequence.blocks:
                    return False
        return True

    def _stalled(self) -> list[Sequence]:
        computing = {chunk.sequence for chunk in self._step.chunks}
        return [
            each for each in self.running if each not in computing and each.ready_until(each.computed) == each.computed
        ]

    def _preempt(self, sequence: Sequence) -> None:
        self.preemptions += 1
        self.running.remove(sequence)
        insort(self.waiting, sequence, key=self._rank.__getitem__)
        sequence.furthest = max(sequence.furthest, sequence.computed)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = [], 0
