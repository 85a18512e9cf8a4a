"""A choice under a grammar in the test's own process, and stand-ins for the model."""

import json
import pickle
import random

import numpy as np

from chiasm.models.checkpoint import Checkpoint
from chiasm.output.formats import REASONING_FORMATS, TOOL_SYNTAXES
from chiasm.output.thought import Phase
from chiasm.v1.decoder_pb2 import FINISH_REASON_STOP, Chat, Structure, Tool
from chiasm_decoder.grammars.builder import specify_grammar
from chiasm_decoder.grammars.constrained_choice import ConstrainedChoice, make_thought_masks, unpack_mask
from chiasm_decoder.grammars.matcher import GrammarMatcher
from chiasm_decoder.output.output_processor import Choice
from chiasm_decoder.request import SamplingParams
from chiasm_decoder.tokenizer.tokenizer import Vocabulary
from tests.support import tiny
from tests.support.outputs import TOOLS

THINK = REASONING_FORMATS["think"]


def byte_vocabulary(folder):
    """Bytes, and a few markers as special tokens."""
    tiny.save_text_model(folder)
    markers = ["<think>", "</think>", "<tool_call>", "<|action_start|>", "<|plugin|>", "<|action_end|>"]
    tiny.save_tokenizer(folder, special_tokens=tiny.SPECIAL_TOKENS + markers)
    return Vocabulary(Checkpoint.open(str(folder)), tiny.VOCABULARY)


def options(**changes):
    return SamplingParams(**{"max_tokens": 2000, "stop_token_ids": frozenset([tiny.END])} | changes)


class InProcess(ConstrainedChoice):
    """Asks its matcher at once, where a decoder would ask a worker process."""

    def add(self, token_id):
        progress = super().add(token_id)
        if not progress.needs_grammar:
            return progress
        return self.settle(progress, self.matcher.advance({0: self.take_input(progress)})[0])


def constrained(vocabulary, syntax="hermes", phase=Phase.UNDECIDED, tools=(), strict=False, end=tiny.END, **structure):
    chat = Chat(tools=[Tool(name=name, parameters=json.dumps(TOOLS[name]), strict=strict) for name in tools])
    spec = specify_grammar(Structure(**structure), chat, TOOL_SYNTAXES[syntax], THINK, phase is Phase.UNDECIDED)
    matcher = GrammarMatcher(pickle.dumps(vocabulary), frozenset([end]))
    choice = InProcess(
        Choice(options(thinking_budget=20), vocabulary, THINK, phase),
        unpack_mask(matcher.compile(spec), len(vocabulary.pieces)),
        make_thought_masks(vocabulary, frozenset([end]), THINK.end),
    )
    choice.matcher = matcher
    return choice


def wander(choice, seed):
    """As a model that knows nothing but is quick to close what it opened."""
    chance, text, end_tag = random.Random(seed), "", []
    for step in range(1, 2001):
        allowed = np.flatnonzero(choice.allowed).tolist()
        closing = [token for token in allowed if token in (*b'"}]<', tiny.END)]
        token = chance.choice(closing if closing and chance.random() < 0.4 else allowed)
        if step % 100 == 0:  # which chance would never spell
            end_tag = list(b"</arg_value>")
        if end_tag and end_tag[0] in allowed:
            token = end_tag.pop(0)
        progress = choice.add(token)
        text += progress.text
        if progress.finish_reason:
            assert progress.finish_reason == FINISH_REASON_STOP
            return text
    raise AssertionError("The choice outlasted its max_tokens")


def accepts(choice, vocabulary, text):
    tokens = vocabulary.encode(text)
    while tokens and choice.allowed[tokens[0]]:
        if choice.add(tokens.pop(0)).finish_reason:
            return not tokens
    return not tokens and bool(choice.allowed[tiny.END])
