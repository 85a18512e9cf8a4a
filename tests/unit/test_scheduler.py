"""The scheduler against a pretend KV cache, which remembers what was written to every slot."""

import random
from collections import Counter

import pytest

from chiasm_decoder.block_pool import BlockPool
from chiasm_decoder.scheduler import Scheduler
from chiasm_decoder.sequence import Options, Prompt, Request, Span, Unit

SLOT = 9


def prompt(*parts):
    """A list is text, and a (name, slots) pair is a unit."""
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(Span(len(tokens), len(tokens) + part[1], Unit(part[0], 0, 0)))
        tokens += [SLOT] * part[1] if isinstance(part, tuple) else part
    return Prompt(tokens, spans)


def meanings(sequence):
    """For each position, a name for everything up to it: all that its keys and values depend on."""
    units = {i: (span.unit, i - span.start) for span in sequence.request.prompt.spans for i in range(*span[:2])}
    names = [hash(sequence.request.options.cache_salt)]
    for position, token in enumerate(sequence.tokens):
        names.append(hash((names[-1], token, units.get(position))))
    return names[1:]


class Simulation:
    def __init__(self, blocks=16, block_size=4, max_sequences=8, max_tokens=32):
        self.scheduler = Scheduler(blocks, block_size, max_sequences, max_tokens)
        self.limits = (max_sequences, max_tokens)
        self.block_size = block_size
        self.memory = {}
        self.live = []
        self.asked = []

    def add(self, prompt, max_tokens=1, choices=1, **options):
        sequences = self.scheduler.add(Request(prompt, Options(max_tokens, **options), {i: [] for i in range(choices)}))
        self.live += sequences
        return sequences[0]

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def deliver(self, index=0):
        request, unit = self.asked.pop(index)
        request.embeddings[unit] = object()

    def step(self, prefill=1000, fails=False):
        step = self.scheduler.schedule(prefill)
        self.asked += [(request, unit) for request, units in step.wanted.items() for unit in units]
        assert len({chunk.sequence for chunk in step.chunks}) == len(step.chunks) <= self.limits[0]
        assert sum(chunk.end - chunk.start for chunk in step.chunks) == step.tokens <= self.limits[1]
        written = set()
        for sequence, start, end, _ in step.chunks:
            assert all(
                span.unit in sequence.request.embeddings for span in sequence.request.prompt.spans_within(start, end)
            )
            for position, meaning in list(enumerate(meanings(sequence)))[start:end]:
                slot = self._slot(sequence, position)
                assert slot not in written
                written.add(slot)
                self.memory[slot] = None if fails else meaning
        if fails:
            self.scheduler.discard_cache()
        else:
            self._finish(step)
        held = Counter(block for sequence in self.live for block in sequence.blocks)
        pool = self.scheduler.pool
        assert pool.holders == [held[block] for block in range(pool.size)]
        assert pool.free == pool.size - len(held)
        return step

    def drain(self):
        for _ in range(10_000):
            if not self.live:
                return
            if not self.step().chunks:
                assert self.asked, "Sequences are stuck with nothing to wait for"
                self.deliver()
        raise AssertionError("Sequences take each other's blocks for ever")

    def _finish(self, step):
        for sequence, _, end, _ in step.chunks:
            assert [self.memory[self._slot(sequence, i)] for i in range(end)] == meanings(sequence)[:end]
        for sequence in [chunk.sequence for chunk in step.chunks if chunk.samples]:
            sequence.tokens.append((sum(sequence.tokens) // 3 + sequence.choice) % 2)
            if sequence.generated == sequence.request.options.max_tokens:
                self.end(sequence)

    def _slot(self, sequence, position):
        return sequence.blocks[position // self.block_size], position % self.block_size


@pytest.mark.parametrize("seed", range(200))
def test_random_arrivals_cancellations_and_pressure_keep_the_cache_right_and_end(seed):
    chance = random.Random(seed)
    block_size = chance.choice([1, 2, 4, 16])
    blocks = -(-48 // block_size) + chance.choice([0, 1, 5, 40])
    simulation = Simulation(blocks, block_size, chance.choice([1, 3, 16]), chance.choice([1, 7, 64]))
    # Few parts, so that prompts often share a start, or differ only in a picture.
    parts = [[1, 0, 1], [0] * 8, [SLOT] * 5, ("cat", 5), ("dog", 5), ("wide", 9)]
    for _ in range(80):
        if chance.random() < 0.3:
            content = prompt(*chance.choices(parts, k=chance.randint(1, 4)))
            options = {"priority": chance.choice([0, 0, -1, 1]), "cache_salt": chance.choice(["", "", "a"])}
            simulation.add(content, chance.randint(1, 12), chance.choice([1, 1, 3]), **options)
        if simulation.live and chance.random() < 0.1:
            simulation.end(chance.choice(simulation.live))
        if simulation.asked and chance.random() < 0.4:
            simulation.deliver(chance.randrange(len(simulation.asked)))
        simulation.step(chance.randint(1, 20), fails=chance.random() < 0.01)
    simulation.drain()
    assert simulation.scheduler.pool.free == blocks
    assert simulation.scheduler.running == simulation.scheduler.waiting == []


def test_tiles_are_prefilled_as_they_arrive():
    simulation = Simulation()
    sequence = simulation.add(prompt([1, 2], ("a", 6), [3], ("b", 6), [4]))
    progress = []
    for _ in range(2):
        simulation.step()
        progress.append(sequence.computed)
        simulation.deliver()
    assert progress == [2, 9]
    assert simulation.step().chunks[0].samples


def test_units_that_the_prefix_cache_covers_are_not_asked_for():
    simulation = Simulation()
    simulation.add(prompt(("a", 8), ("b", 6), [1]))
    simulation.drain()
    again = simulation.add(prompt(("a", 8), ("b", 6), [2]))
    simulation.step()
    assert [unit.digest for _, unit in simulation.asked] == ["b"]
    simulation.drain()
    assert again.cached_tokens == 12


def test_a_request_that_waits_for_embeddings_gives_its_blocks_to_one_that_can_run():
    simulation = Simulation(blocks=4, max_sequences=1)
    simulation.add(prompt([1], ("slow", 14)))
    simulation.step()
    text = simulation.add(prompt([2] * 9), max_tokens=3)
    for _ in range(3):
        simulation.step()
    assert text.generated == 3


def test_a_long_prompt_is_chunked_beside_decoding():
    simulation = Simulation()
    talker = simulation.add(prompt([1]), max_tokens=9)
    simulation.step()
    reader = simulation.add(prompt([2] * 30))
    assert simulation.step(prefill=5).chunks == [(talker, 1, 2, True), (reader, 0, 5, False)]


def test_the_youngest_is_preempted_when_blocks_run_out():
    simulation = Simulation(blocks=2)
    older, younger = (simulation.add(prompt([token] * 4), max_tokens=3) for token in (1, 2))
    simulation.step()
    simulation.step()
    assert (simulation.scheduler.running, simulation.scheduler.waiting) == ([older], [younger])
    simulation.drain()
    assert younger.generated == 3


def test_a_lower_priority_number_goes_first():
    simulation = Simulation(max_tokens=8)
    simulation.add(prompt([1] * 30))
    simulation.step()
    urgent = simulation.add(prompt([2] * 8), priority=-1)
    assert [chunk.sequence for chunk in simulation.step().chunks] == [urgent]


def test_a_short_prompt_does_not_wait_for_all_of_a_long_one():
    simulation = Simulation(blocks=200, max_tokens=8)
    long = simulation.add(prompt([1] * 400))
    simulation.step()
    short = simulation.add(prompt([2] * 16))
    for _ in range(4):
        simulation.step()
    assert (short.generated, long.computed) == (1, 24)


@pytest.mark.parametrize("blocks", [20, 200])
def test_endless_short_prompts_do_not_starve_a_long_one(blocks):
    simulation = Simulation(blocks=blocks, max_tokens=8)
    simulation.add(prompt([3] * 8), max_tokens=4)
    long = simulation.add(prompt([1] * 76))
    for number in range(30):
        simulation.add(prompt([10 + number] * 8), max_tokens=4)
        simulation.step()
    assert long.generated == 1


def test_its_own_work_found_again_after_a_preemption_is_no_cache_hit():
    simulation = Simulation(blocks=5)
    stalled = simulation.add(prompt([1] * 8, ("slow", 10)))
    simulation.step()
    simulation.add(prompt([2] * 4))
    simulation.drain()
    assert (simulation.scheduler.preemptions, stalled.cached_tokens) == (1, 0)


def test_choices_compute_their_prompt_once():
    simulation = Simulation()
    simulation.add(prompt([1] * 17), choices=4)
    assert simulation.step().tokens == 17 + 3


def test_the_pool_evicts_the_stalest_prefix_from_its_tail():
    pool = BlockPool(3)
    blocks = [pool.take() for _ in range(3)]
    for block, name in zip(blocks, [b"head", b"tail", b"recent"], strict=True):
        pool.publish(block, name)
    pool.release(blocks[:2])
    pool.release(blocks[2:])
    assert pool.take() == blocks[1]
    assert pool.find([b"head", b"tail", b"recent"]) == blocks[:1]
