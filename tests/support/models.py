"""Runs a language model in the test's own process, with no engine."""

import torch

from chiasm.models.checkpoint import Checkpoint
from chiasm_decoder.engine.input_builder import build_input
from chiasm_decoder.engine.scheduler import Chunk
from chiasm_decoder.engine.sequence import Sequence
from chiasm_decoder.model.config import read_config
from chiasm_decoder.model.language_model import LanguageModel
from chiasm_decoder.request import Prompt, Request, SamplingParams
from chiasm_kernels.shard import UNSHARDED

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # on a CPU, Triton runs in its interpreter
TOKENS = list(range(3, 272, 7))
ENDS = [21, len(TOKENS) - 1, len(TOKENS)]


def load(folder, kernels, shard=UNSHARDED):
    checkpoint = Checkpoint.open(str(folder))
    return LanguageModel(checkpoint, read_config(checkpoint), kernels, shard)


@torch.inference_mode()
def logits(model):
    """Returns the logits at each of ENDS: after each of two prefill chunks, and after one decode step."""
    model.allocate_kv_cache(blocks=5, block_size=16)
    sequence = Sequence(Request(Prompt(TOKENS), SamplingParams(1)), 0, 16)
    sequence.block_table = [4, 0, 2]
    steps = (build_input([Chunk(sequence, *span, True)], 16) for span in zip([0, *ENDS], ENDS, strict=False))
    moved = (step.map_tensors(lambda each: each.to(model.kernels.device)) for step in steps)
    return torch.cat([model.forward(step, lambda: None) for step in moved]).cpu()


@torch.inference_mode()
def check(model, oracle_folder, tolerance=1e-3):
    """Asserts that the model's logits match those of transformers on the checkpoint in `oracle_folder`."""
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(oracle_folder)(torch.tensor([TOKENS])).logits[0]
    torch.testing.assert_close(logits(model), expected[[end - 1 for end in ENDS]], atol=tolerance, rtol=0)
