"""The scheduler against a pretend KV cache, which remembers what was written to every slot."""

import cProfile
import random
from collections import Counter

import pytest

from chiasm_decoder.engine.block_pool import BlockPool
from chiasm_decoder.engine.scheduler import Scheduler
from chiasm_decoder.request import PlaceholderSpan, Prompt, Request, SamplingParams, Unit

IMAGE_TOKEN = 9


def prompt(*parts):
    """A list is text, and a (name, token count) pair is a unit."""
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, tuple):
            spans.append(PlaceholderSpan(len(tokens), len(tokens) + part[1], Unit(part[0], 0, 0)))
        tokens += [IMAGE_TOKEN] * part[1] if isinstance(part, tuple) else part
    return Prompt(tokens, spans)


def meanings(sequence):
    """For each position, a name for everything up to it: all that its keys and values depend on."""
    units = {i: (span.unit, i - span.start) for span in sequence.request.prompt.spans for i in range(*span[:2])}
    names = [hash(sequence.request.params.cache_salt)]
    for position, token in enumerate(sequence.tokens):
        names.append(hash((names[-1], token, units.get(position))))
    return names[1:]


class Simulation:
    """Drives a scheduler as the engine and the encoders would, and checks its invariants after each step."""

    def __init__(self, blocks=16, block_size=4, max_sequences=8, max_tokens=32, max_rows=1000):
        self.scheduler = Scheduler(blocks, block_size, max_sequences, max_tokens, max_rows)
        self.limits = (max_sequences, max_tokens)
        self.block_size = block_size
        self.memory = {}
        self.live = []
        self.asked = []
        self.requests = []

    def add(self, prompt, max_tokens=1, choices=1, **options):
        sequences = self.scheduler.add(
            Request(prompt, SamplingParams(max_tokens, **options), {i: [] for i in range(choices)})
        )
        self.live += sequences
        self.requests.append(sequences[0].request)
        return sequences[0]

    def end(self, sequence):
        self.live.remove(sequence)
        self.scheduler.remove(sequence)

    def deliver(self, index=0):
        self.scheduler.supply_embedding(*self.asked.pop(index), object())

    def held_rows(self):
        """By request, counting what has been asked of the encoders."""
        sizes = [{span.unit: span.end - span.start for span in each.prompt.spans} for each in self.requests]
        assert all(each.embeddings.keys() <= each.granted_units for each in self.requests)
        return [sum(map(own.get, each.granted_units)) for each, own in zip(self.requests, sizes, strict=True)]

    def step(self, prefill=1000, fails=False, late_masks=lambda: False):
        step = self.scheduler.schedule(prefill)
        assert step.units_to_fetch.keys() <= {sequence.request for sequence in self.live}
        assert not any(chunk.sequence.awaits_mask for chunk in step.chunks)
        assert sum(self.held_rows()) == self.scheduler.embeddings.bytes
        self.asked += [(request, unit) for request, units in step.units_to_fetch.items() for unit in units]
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
            self._finish(step, late_masks)
        held = Counter(block for sequence in self.live for block in sequence.block_table)
        pool = self.scheduler.pool
        assert pool.ref_counts == [held[block] for block in range(pool.num_blocks)]
        assert pool.num_free_blocks == pool.num_blocks - len(held)
        return step

    def deliver_masks(self):
        for sequence in self.live:
            sequence.awaits_mask = False

    def drain(self):
        self.deliver_masks()
        for _ in range(10_000):
            if not self.live:
                return
            if not self.step().chunks:
                assert self.asked, "Sequences are stuck with nothing to wait for"
                self.deliver()
        raise AssertionError("Sequences take each other's blocks for ever")

    def _finish(self, step, late_masks):
        for sequence, _, end, _ in step.chunks:
            assert [self.memory[self._slot(sequence, i)] for i in range(end)] == meanings(sequence)[:end]
        for sequence in [chunk.sequence for chunk in step.chunks if chunk.samples]:
            if sequence.num_output_tokens and late_masks():
                self.scheduler.pause_for_mask(sequence)
                continue
            sequence.tokens.append((sum(sequence.tokens) // 3 + sequence.choice) % 2)
            if sequence.num_output_tokens == sequence.request.params.max_tokens:
                self.end(sequence)

    def _slot(self, sequence, position):
        return sequence.block_table[position // self.block_size], position % self.block_size


@pytest.mark.parametrize("seed", range(300))
def test_random_arrivals_cancellations_and_pressure_keep_the_cache_right_and_end(seed):
    chance = random.Random(seed)
    block_size = chance.choice([1, 2, 4, 16])
    blocks = -(-48 // block_size) + chance.choice([0, 1, 5, 40])
    max_rows = chance.choice([1, 12, 30, 1000])
    simulation = Simulation(blocks, block_size, chance.choice([1, 3, 16]), chance.choice([1, 7, 64]), max_rows)
    # Few parts, so that prompts often share a start, or differ only in an image.
    parts = [[1, 0, 1], [0] * 8, [IMAGE_TOKEN] * 5, ("cat", 5), ("dog", 5), ("wide", 9)]
    for _ in range(80):
        if chance.random() < 0.3:
            content = prompt(*chance.choices(parts, k=chance.randint(1, 4)))
            options = {"priority": chance.choice([0, 0, -1, 1]), "cache_salt": chance.choice(["", "", "a"])}
            simulation.add(content, chance.randint(1, 12), chance.choice([1, 1, 3, 9]), **options)
        if simulation.live and chance.random() < 0.1:
            simulation.end(chance.choice(simulation.live))
        if simulation.asked and chance.random() < 0.4:
            simulation.deliver(chance.randrange(len(simulation.asked)))
        if chance.random() < 0.3:
            simulation.deliver_masks()
        simulation.step(chance.randint(1, 20), chance.random() < 0.01, lambda: chance.random() < 0.1)
        assert sum(sorted(simulation.held_rows())[:-1]) <= max_rows  # one request may overdraw
    simulation.drain()
    scheduler = simulation.scheduler
    assert (scheduler.pool.num_free_blocks, scheduler.embeddings.bytes) == (blocks, 0)
    assert (scheduler.running, scheduler.waiting_counts()) == ([], {})


def test_a_request_that_leaves_before_its_first_step_asks_for_nothing():
    simulation = Simulation()
    simulation.end(simulation.add(prompt(("a", 6))))
    assert simulation.step().units_to_fetch == {}


def test_embeddings_are_granted_by_priority_then_to_the_oldest_and_the_smallest_in_turn():
    simulation, order = Simulation(max_rows=10), []
    for name, rows, priority in [("old", 10, 0), ("middle", 9, 0), ("small", 6, 0), ("urgent", 10, -1)]:
        simulation.add(prompt((name, rows), [1]), max_tokens=20, priority=priority)
    for _ in range(4):
        simulation.step()
        [(_, unit)] = simulation.asked
        order.append(unit.digest)
        simulation.deliver()
        simulation.step()
    assert order == ["urgent", "small", "old", "middle"]


def test_embeddings_that_were_evicted_are_fetched_again_after_a_preemption():
    simulation = Simulation(max_rows=8)
    first, second = (simulation.add(prompt((name, 8)), max_tokens=9) for name in "ab")
    for _ in range(2):
        simulation.step()
        simulation.deliver()
        simulation.step()
    assert first.num_output_tokens and second.num_output_tokens and simulation.held_rows() == [0, 8]
    simulation.step(fails=True)
    simulation.drain()
    assert first.num_output_tokens == second.num_output_tokens == 9


def test_small_images_overtake_a_large_one_only_while_that_waits_for_an_older_one():
    simulation = Simulation(blocks=99, max_rows=20)
    slow = simulation.add(prompt(("slow", 8)))
    simulation.step()
    simulation.add(prompt(("large", 19)))
    for name in "abc":
        simulation.add(prompt((name, 2)))
    simulation.step()
    simulation.end(slow)
    simulation.add(prompt(("late", 1)))
    simulation.step()
    assert [unit.digest for _, unit in simulation.asked] == ["slow", "a", "b", "c"]


def test_a_cached_image_waits_for_no_grant():
    simulation = Simulation(max_rows=8)
    simulation.add(prompt(("a", 8), [1]))
    simulation.drain()
    simulation.add(prompt(("slow", 8)))
    simulation.add(prompt(("next", 8)))
    again = simulation.add(prompt(("a", 8), [2]))
    simulation.step()
    assert again.num_output_tokens == 1


@pytest.mark.parametrize("part", [[1] * 40, ("image", 40)], ids=["text", "images"])
def test_the_work_of_a_step_and_of_a_cancellation_does_not_grow_with_the_queue(part):
    def calls(queued):
        scheduler = Scheduler(64, 4, 8, 32, 10**6)
        choices = {choice: [] for choice in range(128)}
        groups = [scheduler.add(Request(prompt([2, n], part), SamplingParams(99), choices)) for n in range(queued)]

        def step():
            for chunk in scheduler.schedule(12).chunks:
                if chunk.samples:
                    chunk.sequence.tokens.append(0)

        for _ in range(60):
            step()
        with cProfile.Profile() as profile:
            step()
            scheduler.remove(*groups[-1])
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(300) < 1.1 * calls(10)


def test_tiles_are_prefilled_as_they_arrive():
    simulation = Simulation()
    sequence = simulation.add(prompt([1, 2], ("a", 6), [3], ("b", 6), [4]))
    progress = []
    for _ in range(2):
        simulation.step()
        progress.append(sequence.num_computed_tokens)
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
    assert text.num_output_tokens == 3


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
    assert (simulation.scheduler.running, simulation.scheduler.waiting_counts()[younger.request]) == ([older], 1)
    simulation.drain()
    assert younger.num_output_tokens == 3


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
    assert (short.num_output_tokens, long.num_computed_tokens) == (1, 24)


@pytest.mark.parametrize("blocks", [20, 200])
def test_endless_short_prompts_do_not_starve_a_long_one(blocks):
    simulation = Simulation(blocks=blocks, max_tokens=8)
    simulation.add(prompt([3] * 8), max_tokens=4)
    long = simulation.add(prompt([1] * 76))
    for number in range(30):
        simulation.add(prompt([10 + number] * 8), max_tokens=4)
        simulation.step()
    assert long.num_output_tokens == 1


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


def test_many_choices_take_turns_beside_another_request_and_not_when_alone():
    simulation = Simulation(blocks=400, max_sequences=41, max_tokens=64)
    simulation.add(prompt([1]), max_tokens=30, choices=40)
    simulation.step()
    assert simulation.step(prefill=6).tokens == 40
    neighbour = simulation.add(prompt([2]), max_tokens=30)
    simulation.step()
    queued = simulation.add(prompt([3]), choices=5)
    assert [simulation.step(prefill=6).tokens for _ in range(8)] == [1 + 4 + 6] * 8
    assert (
        {each.num_output_tokens for each in simulation.live[:40]},
        neighbour.num_output_tokens,
        queued.num_output_tokens,
    ) == ({5}, 9, 0)


def test_requests_with_many_choices_do_not_keep_an_ordinary_one_out():
    simulation = Simulation(blocks=999, max_sequences=32, max_tokens=64)
    *_, queued = [simulation.add(prompt([n]), max_tokens=50, choices=16) for n in range(3)]
    for _ in range(3):
        simulation.step(prefill=4)
    ordinary = simulation.add(prompt([1, 2, 3]), max_tokens=5, choices=2)
    for _ in range(6):
        simulation.step(prefill=4)
    assert (ordinary.num_output_tokens, queued.num_output_tokens) == (5, 0)
    simulation.drain()


def test_the_pool_evicts_the_stalest_prefix_from_its_tail():
    pool = BlockPool(3)
    blocks = [pool.allocate() for _ in range(3)]
    for block, name in zip(blocks, [b"head", b"tail", b"recent"], strict=True):
        pool.cache_block(block, name)
    pool.release(blocks[:2])
    pool.release(blocks[2:])
    assert pool.allocate() == blocks[1]
    assert pool.find_cached_prefix([b"head", b"tail", b"recent"]) == blocks[:1]
