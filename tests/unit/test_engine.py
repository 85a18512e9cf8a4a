"""The engine as it runs on a GPU, with overlap scheduling and CUDA graph padding, against the CPU's simpler loop."""

import asyncio
import random
from contextlib import aclosing

import pytest

from chiasm.settings import DecoderSettings
from chiasm.v1 import decoder_pb2 as wire
from chiasm_decoder.engine import engine, tensor_parallel
from chiasm_decoder.engine.cuda_graphs import CudaGraphRunner
from chiasm_decoder.engine.model_runner import ModelRunner
from chiasm_decoder.main import assemble
from tests.support import tiny

EXTRAS = [{}, {"n": 3}, {"structure": wire.Structure(json_schema='{"type": "array", "items": {"type": "boolean"}}')}]


def random_request(dice):
    start = dice.choice([[], [7] * 20])
    return wire.GenerateRequest(
        token_ids=wire.TokenIds(ids=start + dice.choices(range(256), k=dice.randint(1, 30))),
        sampling=wire.Sampling(temperature=dice.choice([0, 1]), seed=1, frequency_penalty=dice.choice([0, 1])),
        stopping=wire.Stopping(max_tokens=dice.randint(1, 30), strings=dice.choice([[], ["a", "e"]])),
        top_logprobs=0,
        **dice.choice(EXTRAS),
    )


async def answer(service, request, leaves):
    tokens, logprobs = {}, {}
    async with aclosing(service._generate(request, None)) as responses:
        async for response in responses:
            if leaves:
                return [], []
            for delta in response.choices:
                tokens.setdefault(delta.index, []).extend(delta.token_ids)
                logprobs.setdefault(delta.index, []).extend(each.chosen.logprob for each in delta.logprobs)
    return sorted(tokens.items()), [value for _, values in sorted(logprobs.items()) for value in values]


async def answers(folder, requests, **settings):
    sizes = {"block_size": 4, "kv_cache_tokens": 120, "max_num_seqs": 11, "max_num_batched_tokens": 24}
    service = assemble(DecoderSettings(model=str(folder), dtype="float32", **sizes | settings))
    running = asyncio.create_task(asyncio.to_thread(lambda: (service.engine.warm_up(), service.engine.run())))
    try:
        found = await asyncio.gather(*(answer(service, each, index % 7 == 6) for index, each in enumerate(requests)))
        # An answer's own blocks are found again by a prompt that goes on from it.
        for request, (tokens, _) in list(zip(requests, found, strict=True))[:6]:
            longer = wire.GenerateRequest(token_ids={"ids": [*request.token_ids.ids, *tokens[0][1]]})
            longer.MergeFrom(wire.GenerateRequest(sampling={"temperature": 0}, stopping={"max_tokens": 3}))
            found.append(await answer(service, longer, False))
    finally:
        service.engine.stop()
        await running
    assert service.load().used_blocks == 0 < service.load().preemptions
    return found


@pytest.mark.parametrize(("seed", "failure_rate", "is_eager"), [(0, 0, False), (1, 0.1, False), (2, 0, True)])
async def test_overlap_scheduling_changes_no_answer(tmp_path, monkeypatch, seed, failure_rate, is_eager):
    folder, dice = tiny.save_text_model(tmp_path), random.Random(seed)
    requests = [random_request(dice) for _ in range(30)]
    monkeypatch.setattr(tensor_parallel, "ModelRunner", lambda *given, on_gpu: ModelRunner(*given, on_gpu=False))
    expected = await answers(folder, requests)

    static_sizes, late_steps, run, forward = set(), [], CudaGraphRunner.run, ModelRunner.forward
    build_input = engine.build_input

    def fail_in_a_shared_batch(chunks, *rest):
        if len({chunk.sequence.request for chunk in chunks}) > 1 and dice.random() < failure_rate:
            raise MemoryError
        return build_input(chunks, *rest)

    monkeypatch.setattr(engine, "build_input", fail_in_a_shared_batch)
    monkeypatch.setattr(tensor_parallel, "ModelRunner", lambda *given, on_gpu: ModelRunner(*given, on_gpu=True))
    monkeypatch.setattr(
        CudaGraphRunner, "run", lambda self, step: static_sizes.add(len(step.token_ids)) or run(self, step)
    )
    monkeypatch.setattr(ModelRunner, "forward", lambda *given: late_steps.append(given[2]) or forward(*given))
    found = await answers(folder, requests, enforce_eager=is_eager)
    assert [tokens for tokens, _ in found] == [tokens for tokens, _ in expected]
    for (_, ours), (_, theirs) in zip(found, expected, strict=True):
        assert ours == pytest.approx(theirs, abs=1e-3)
    assert sum(map(bool, late_steps)) > len(late_steps) / 2
    assert bool(static_sizes - {1, 2, 4, 8, 11}) != is_eager  # some were padded
