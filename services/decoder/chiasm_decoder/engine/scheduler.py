"""Decides which tokens each step computes (continuous batching with chunked prefill), and which sequences to preempt.

It runs on the engine thread, and holds no tensors.

Decoding goes first, then chunks of prompts by priority. Within one priority, steps alternate between the oldest prompt
first and the shortest first, so neither long nor short ones starve. A sequence is admitted with blocks for all its
tokens so far, so only decoding can run out of them. A sequence that waits for embeddings blocks no other: its request
leaves the queue until the next unit arrives, and it is the first to be preempted.

A step looks only at the running sequences and at the head of the queue, so its cost does not grow with the queue.
"""

import math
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
from chiasm_decoder.request import Embedding, PlaceholderSpan, Request, Unit

_UNTHROTTLED_CHOICES = 4  # this many choices of a request decode in every step; see `_throttled_choices`


class Chunk(NamedTuple):
    """The tokens from `start` up to `end` that a step computes for one sequence. In decoding, it is one token."""

    sequence: Sequence
    start: int
    end: int
    samples: bool  # it includes the sequence's last token, so the step samples a new one


@dataclass
class Step:
    """The scheduler's output: one batch for the model, and the embeddings to request."""

    chunks: list[Chunk] = field(default_factory=list)
    tokens: int = 0
    prefill_tokens: int = 0
    units_to_fetch: dict[Request, list[Unit]] = field(default_factory=dict)  # to request from the encoders now


@dataclass
class _SequenceGroup:
    """The unfinished sequences of one request."""

    sequences: set[Sequence]
    waiting: deque[Sequence]  # those with no blocks, by choice
    unprefilled: set[Sequence]  # those that have not got past the prompt, and so may need its embeddings


class Scheduler:
    """Owns the waiting queue, the running sequences, the KV cache's blocks and the embedding memory.

    Sequences are ordered by priority, then arrival, then choice. Every request must fit in the KV cache alone, so that
    the first sequence in that order can always continue.
    """

    def __init__(
        self, blocks: int, block_size: int, max_sequences: int, max_batched_tokens: int, max_embedding_bytes: int
    ) -> None:
        self.pool = BlockPool(blocks)
        self.embeddings = EmbeddingStore(max_embedding_bytes)
        self.running: list[Sequence] = []  # sorted by `_by_arrival`
        self.preemptions = 0
        self._block_size = block_size
        self._max_sequences = max_sequences
        self._max_batched_tokens = max_batched_tokens
        self._groups: dict[Request, _SequenceGroup] = {}
        self._queue = RequestQueue()  # requests with a waiting sequence, unless that waits for an embedding
        self._few_choices_queue = RequestQueue()  # those of them with too few choices ever to be throttled
        self._arrivals = count()
        self._step = Step()  # the step that is being scheduled
        self._is_turn_of_shortest = False

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence.request in self._groups and sequence in self._groups[sequence.request].sequences

    def waiting_counts(self) -> dict[Request, int]:
        """Returns the number of waiting sequences of each request. Any thread may call it."""
        return {request: len(group.waiting) for request, group in self._groups.copy().items()}

    def add(self, request: Request) -> list[Sequence]:
        """Queues a request, and returns a new sequence for each of its choices."""
        request.arrival = next(self._arrivals)
        sequences = [Sequence(request, choice, self._block_size) for choice in sorted(request.choices)]
        self._groups[request] = _SequenceGroup(set(sequences), deque(sequences), set(sequences))
        # Embeddings are requested now, so that encoding overlaps the wait for blocks. A request that needs a grant
        # for them joins the queue once it has that.
        if not (request.prompt.spans and self.embeddings.enqueue(request, self._needed_spans(request))):
            self._enqueue(request)
        return sequences

    def remove(self, *sequences: Sequence) -> None:
        """Frees sequences that have finished or are cancelled. A second call does nothing."""
        for sequence in filter(self.__contains__, sequences):
            request, group = sequence.request, self._groups[sequence.request]
            group.sequences.remove(sequence)
            if sequence.block_table:
                self.running.remove(sequence)
            else:
                group.waiting.remove(sequence)
            self._release(sequence)
            self._mark_prefilled(sequence)
            if not group.waiting:
                self._dequeue(request)
            if not group.sequences:
                self.embeddings.release(request)
                del self._groups[request]

    def supply_embedding(self, request: Request, unit: Unit, embedding: Embedding) -> None:
        """Stores a unit's embeddings, and puts its request back in the queue."""
        if request in self._groups:
            self.embeddings.put(request, unit, embedding)
            self._enqueue(request)

    def pause_for_mask(self, sequence: Sequence) -> None:
        """Pauses a sequence whose token mask came too late. Its last token is computed again once the mask is there."""
        sequence.awaits_mask = True
        sequence.num_computed_tokens = min(sequence.num_computed_tokens, len(sequence.tokens) - 1)

    def discard_cache(self) -> None:
        """Preempts every sequence and empties the prefix cache.

        Call it after a failed step, whose blocks are in the prefix cache but perhaps were never written.
        """
        for sequence in list(self.running):
            self._preempt(sequence)
        self.pool.reset_prefix_cache()

    def schedule(self, prefill_budget: int) -> Step:
        """Returns the next step. If it decodes, it prefills at most `prefill_budget` tokens beside that.

        The caller must run the steps in order, and append each sampled token, or a stand-in, before scheduling the
        next.
        """
        step = self._step
        self._grant_embeddings()
        decoding = [each for each in self.running if each.is_decoding and not each.awaits_mask]
        throttled = _throttled_choices(decoding, prefill_budget)
        for sequence in decoding:
            if sequence.block_table and sequence not in throttled and self._has_room(self._max_batched_tokens):
                self._schedule_decode(sequence)
        token_budget = self._max_batched_tokens
        if step.chunks:
            token_budget = min(token_budget, step.tokens + prefill_budget)
        self._schedule_prefills(token_budget, throttled)
        if not step.chunks:  # the engine is about to sleep, and a request may just have lost its cached prefix
            self._grant_embeddings()
        self._step = Step()
        return step

    def _grant_embeddings(self) -> None:
        for request, units in self.embeddings.grant(self._needed_spans):
            if units:
                self._step.units_to_fetch.setdefault(request, []).extend(units)
            self._enqueue(request)

    def _needed_spans(self, request: Request) -> Iterator[PlaceholderSpan]:
        """Returns the spans that the prefix cache does not cover for the request's next waiting sequence."""
        waiting, end = self._groups[request].waiting, len(request.prompt.token_ids)
        start = len(self._cached_blocks(waiting[0])) * self._block_size if waiting else end
        return request.prompt.spans_within(start, end)

    def _enqueue(self, request: Request) -> None:
        if self._groups[request].waiting:
            self._queue.add(request, len(request.prompt.token_ids))
            if len(request.choices) <= _UNTHROTTLED_CHOICES:
                self._few_choices_queue.add(request, len(request.prompt.token_ids))

    def _dequeue(self, request: Request) -> None:
        self._queue.discard(request)
        self._few_choices_queue.discard(request)

    def _schedule_prefills(self, token_budget: int, throttled: set[Sequence]) -> None:
        """Fills the step with prefill chunks, up to `token_budget` tokens in all.

        It merges the running sequences that have tokens left with the waiting queue, in this step's order: the oldest
        first or the shortest first.
        """
        by_length = self._is_turn_of_shortest
        order = _by_length if by_length else _by_arrival
        scheduled = {chunk.sequence for chunk in self._step.chunks} | throttled
        running = deque(sorted((each for each in self.running if each not in scheduled), key=order))
        max_chunks = self._max_sequences - len([each for each in running if each.awaits_mask])
        is_admitting = True
        while self._has_room(token_budget):
            # The places of throttled choices in the batch go only to requests with few choices. Otherwise two requests
            # with n=128 would keep all others out.
            queue = self._queue if len(self._step.chunks) < max_chunks - len(throttled) else self._few_choices_queue
            head = None
            if is_admitting and len(self._step.chunks) < max_chunks:
                head = queue.first(by_size=by_length)
            if head and not (running and order(running[0]) < order(self._groups[head].waiting[0])):
                sequence = self._groups[head].waiting[0]
                is_admitting = self._try_admit(sequence)
            elif running:
                sequence = running.popleft()
            else:
                break
            if sequence.block_table and not sequence.awaits_mask and sequence not in scheduled:
                scheduled.add(sequence)
                self._schedule_prefill(sequence, token_budget)
        # While an older sequence waits for blocks, shorter ones must not take each that comes free.
        if by_length or self._step.prefill_tokens:
            self._is_turn_of_shortest = not by_length and is_admitting
        if by_length and not self._step.prefill_tokens:
            # Try the other order, because an empty step would let the engine sleep.
            self._schedule_prefills(token_budget, throttled)

    def _has_room(self, token_budget: int) -> bool:
        return self._step.tokens < token_budget and len(self._step.chunks) < self._max_sequences

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Returns the prefix cache's hits beyond the computed tokens. The last token is left out, for its logits."""
        first = sequence.num_computed_tokens // self._block_size
        end = (len(sequence.tokens) - 1) // self._block_size
        return self.pool.find_cached_prefix(map(sequence.block_hash, range(first, end)))

    def _try_admit(self, sequence: Sequence) -> bool:
        """Admits a waiting sequence, or takes its request out of the queue until an embedding arrives.

        Returns False if the sequence lacks only blocks. No sequence behind it may then be admitted, or it could starve.
        """
        request, group = sequence.request, self._groups[sequence.request]
        cached = self._cached_blocks(sequence)
        start = len(cached) * self._block_size
        end = sequence.ready_until(start)
        if end == len(sequence.tokens):
            return self._allocate_blocks(sequence, cached, may_preempt=True)
        lacks_grant = self.embeddings.enqueue(request, request.prompt.spans_within(start, len(sequence.tokens)))
        # One choice prefills the units that have arrived, and the others find its blocks in the prefix cache later.
        may_begin = end > start and len(group.waiting) == len(group.sequences) and not lacks_grant
        if may_begin and len(self.running) < self._max_sequences:
            self._allocate_blocks(sequence, cached, may_preempt=False)
        self._dequeue(request)
        return True

    def _allocate_blocks(self, sequence: Sequence, cached: list[int], may_preempt: bool) -> bool:
        """Gives a sequence blocks for all its tokens and makes it run. Returns False if there are too few.

        With `may_preempt`, it takes blocks from sequences that are waiting for embeddings.
        """
        fresh = math.ceil(len(sequence.tokens) / self._block_size) - len(cached)

        def missing() -> int:
            unreferenced = [block for block in cached if not self.pool.ref_counts[block]]  # they count as free now
            return fresh + len(unreferenced) - self.pool.num_free_blocks

        stalled = self._stalled() if may_preempt and missing() > 0 else []
        stalled_refs = Counter(block for each in stalled for block in each.block_table)
        reclaimable = {block for block, refs in stalled_refs.items() if refs == self.pool.ref_counts[block]}
        reclaimable.difference_update(cached)
        # Preempt only if that frees enough blocks. Otherwise it livelocks: the stalled sequences would be admitted
        # again in turn, and never all be out at once.
        if missing() > len(reclaimable):
            return False
        while missing() > 0:
            self._preempt(stalled.pop())
        sequence.block_table = [self.pool.share(block) for block in cached]
        sequence.block_table += [self.pool.allocate() for _ in range(fresh)]
        self._skip_to(sequence, len(cached) * self._block_size)
        waiting = self._groups[sequence.request].waiting
        waiting.remove(sequence)
        if not waiting:
            self._dequeue(sequence.request)
        insort(self.running, sequence, key=_by_arrival)
        return True

    def _schedule_prefill(self, sequence: Sequence, token_budget: int) -> None:
        """Schedules the next chunk of a running sequence's prompt, as far as the token budget and its embeddings go."""
        # Another choice, or a request with the same prefix, may have cached more blocks meanwhile. Swap those in.
        for index, block in enumerate(self._cached_blocks(sequence), sequence.num_computed_tokens // self._block_size):
            own, sequence.block_table[index] = sequence.block_table[index], self.pool.share(block)
            self.pool.release([own])
            self._skip_to(sequence, (index + 1) * self._block_size)
        start = sequence.num_computed_tokens
        end = min(sequence.ready_until(start), start + token_budget - self._step.tokens)
        if end > start:
            self._step.prefill_tokens += end - start
            self._add_chunk(sequence, end)
            if end >= sequence.num_prompt_tokens:
                self._mark_prefilled(sequence)

    def _mark_prefilled(self, sequence: Sequence) -> None:
        """Notes that a sequence needs its embeddings no more, and unpins them if no other choice does.

        The step that is being scheduled can still use them, because embeddings are evicted only before a step's chunks
        are chosen, or when it has none.
        """
        unprefilled = self._groups[sequence.request].unprefilled
        unprefilled.discard(sequence)
        if not unprefilled:
            self.embeddings.unpin(sequence.request)

    def _skip_to(self, sequence: Sequence, position: int) -> None:
        """Counts the tokens up to `position` as computed, because the prefix cache has supplied them."""
        if not sequence.num_output_tokens:  # its own blocks, found again after a preemption, do not count as cache hits
            sequence.cached_tokens += max(0, position - max(sequence.num_computed_tokens, sequence.preempted_at))
        sequence.num_computed_tokens = position
        if position >= sequence.num_prompt_tokens:
            self._mark_prefilled(sequence)

    def _add_chunk(self, sequence: Sequence, end: int) -> None:
        """Adds a chunk that ends at `end` to the step, and adds the blocks that it fills to the prefix cache."""
        start, sequence.num_computed_tokens = sequence.num_computed_tokens, end
        self._step.chunks.append(Chunk(sequence, start, end, end == len(sequence.tokens)))
        self._step.tokens += end - start
        # Blocks are cached before they are computed. A layer writes all its keys and values before any attention, so
        # even this step may share them. A block that ends in a stand-in token has no hash yet, and waits a step.
        known = min(end, len(sequence.tokens) - 1) if sequence.has_future_token else end
        for index in range(max(0, start - 1) // self._block_size, known // self._block_size):
            self.pool.cache_block(sequence.block_table[index], sequence.block_hash(index))

    def _schedule_decode(self, sequence: Sequence) -> None:
        """Schedules a sequence's next token, and preempts for a block if none is free.

        A sequence that is waiting for embeddings is preempted first, and else the last running one, which may be this
        one.
        """
        while len(sequence.tokens) > len(sequence.block_table) * self._block_size:
            if self.pool.num_free_blocks:
                sequence.block_table.append(self.pool.allocate())
            else:
                candidates = self._stalled() or self.running
                self._preempt(candidates[-1])
                if not sequence.block_table:
                    return
        self._add_chunk(sequence, sequence.num_computed_tokens + 1)

    def _stalled(self) -> list[Sequence]:
        """Returns the running sequences that are not in this step and cannot continue until an embedding arrives."""
        computing = {chunk.sequence for chunk in self._step.chunks}
        return [
            each
            for each in self.running
            if each not in computing and each.ready_until(each.num_computed_tokens) == each.num_computed_tokens
        ]

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a running sequence's blocks and puts it back in the queue, to be recomputed."""
        self.preemptions += 1
        self.running.remove(sequence)
        group = self._groups[sequence.request]
        insort(group.waiting, sequence, key=_by_arrival)
        group.unprefilled.add(sequence)
        self.embeddings.pin(sequence.request)
        self._enqueue(sequence.request)
        sequence.preempted_at = max(sequence.preempted_at, sequence.num_computed_tokens)
        self._release(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.block_table)
        sequence.block_table, sequence.num_computed_tokens = [], 0


def _throttled_choices(decoding: list[Sequence], budget: int) -> set[Sequence]:
    """Returns the sequences that skip this step, so that a request with many choices does not slow other requests.

    Each request decodes `_UNTHROTTLED_CHOICES` choices. All further choices share `budget` tokens, and those with the
    fewest generated tokens go first. A request that decodes alone is not throttled.
    """
    if len(decoding) <= _UNTHROTTLED_CHOICES + budget or decoding[0].request is decoding[-1].request:
        return set()
    taken, extra_choices = Counter[Request](), []
    for sequence in sorted(decoding, key=lambda each: each.num_output_tokens):
        taken[sequence.request] += 1
        if taken[sequence.request] > _UNTHROTTLED_CHOICES:
            extra_choices.append(sequence)
    return set(extra_choices[budget:])


def _by_arrival(sequence: Sequence) -> tuple[int, ...]:
    """The sort key for oldest first. Priority comes before age."""
    return sequence.request.params.priority, sequence.request.arrival, sequence.choice


def _by_length(sequence: Sequence) -> tuple[int, ...]:
    """The sort key for fewest remaining tokens first. Priority comes before length."""
    priority, *age = _by_arrival(sequence)
    return priority, len(sequence.tokens) - sequence.num_computed_tokens, *age
