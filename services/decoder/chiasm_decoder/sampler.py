"""Picks the next token of each sequence. Every adjustment is one indexed operation for the whole batch."""

import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Series
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiasm_decoder.constraints import Allowed
from chiasm_decoder.sequence import Options, Sequence
from chiasm_kernels.plain import Draws, Kernels


class Sampled(NamedTuple):
    token_id: int
    logprobs: list[tuple[int, float]] | None  # if asked for: the token itself, then the most likely ones


def sample(kernels: Kernels, logits: Tensor, sequences: list[Sequence], masks: Mapping[int, Allowed]) -> list[Sampled]:
    """`logits` has a row for each sequence, and is overwritten. `masks` are by row."""
    options = [sequence.request.options for sequence in sequences]
    reporting = [row for row, option in enumerate(options) if option.top_logprobs is not None]
    logprobs = logits[reporting].log_softmax(dim=-1) if reporting else None

    _bias(logits, sequences)
    _penalize(logits, sequences)
    if masks:
        allowed = torch.from_numpy(np.stack(list(masks.values()))).to(logits.device)
        logits[list(masks)] = logits[list(masks)].where(allowed, -math.inf)

    def column(values: list[Any], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.tensor(values, dtype=dtype, device=logits.device)

    draws = Draws(
        temperature=column([option.temperature for option in options]),
        top_k=column([option.top_k for option in options], torch.int64),
        top_p=column([option.top_p for option in options]),
        min_p=column([option.min_p for option in options]),
        keys=column([_draw_key(sequence) for sequence in sequences], torch.int64),
    )
    tokens = kernels.sample(logits, draws)

    reports = {}
    if logprobs is not None:
        counts = [options[row].top_logprobs or 0 for row in reporting]
        ids = torch.cat([tokens[reporting, None], logprobs.topk(max(counts)).indices], dim=1)
        values = logprobs.gather(1, ids)
        for row, count, row_ids, row_values in zip(reporting, counts, ids.tolist(), values.tolist(), strict=True):
            reports[row] = list(zip(row_ids, row_values, strict=True))[: count + 1]
    return [Sampled(token, reports.get(row)) for row, token in enumerate(tokens.tolist())]


def _draw_key(sequence: Sequence) -> int:
    place = struct.pack("<qqq", sequence.request.options.seed, sequence.choice, sequence.generated)
    return int.from_bytes(hashlib.blake2b(place, digest_size=8).digest(), signed=True)


def _bias(logits: Tensor, sequences: list[Sequence]) -> None:
    entries = []
    for row, sequence in enumerate(sequences):
        options = sequence.request.options
        entries += [(row, token, bias) for token, bias in options.logit_bias.items()]
        if sequence.generated < options.min_tokens:
            entries += [(row, token, -math.inf) for token in options.stop_token_ids]
    if entries:
        rows, tokens, biases = (torch.tensor(values, device=logits.device) for values in zip(*entries, strict=True))
        logits.index_put_((rows, tokens), biases.float(), accumulate=True)


def _penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """The repetition penalty counts the prompt too, as in transformers; the other two count only the answer."""

    def occurrences(
        penalty: Callable[[Options], float], neutral: float, with_prompt: bool = False
    ) -> tuple[tuple[Tensor, Tensor], Tensor] | None:
        seen: list[tuple[int, float, Series[int]]] = [
            (row, strength, sequence.tokens[0 if with_prompt else sequence.prompt_length :])
            for row, sequence in enumerate(sequences)
            if (strength := penalty(sequence.request.options)) != neutral
        ]
        if not seen:
            return None
        rows, strengths, tokens = zip(*seen, strict=True)
        counts = [len(history) for history in tokens]
        columns = (np.repeat(rows, counts), np.concatenate(tokens), np.repeat(strengths, counts))
        row_index, token_index, amounts = (torch.from_numpy(column).to(logits.device) for column in columns)
        return (row_index, token_index), amounts.float()

    # A token that occurs twice is assigned the same value twice, and is accumulated twice.
    if found := occurrences(lambda options: options.repetition_penalty, 1, with_prompt=True):
        where, factors = found
        logits[where] = torch.where(logits[where] > 0, logits[where] / factors, logits[where] * factors)
    if found := occurrences(lambda options: options.presence_penalty, 0):
        logits[found[0]] = logits[found[0]] - found[1]
    if found := occurrences(lambda options: options.frequency_penalty, 0):
        logits.index_put_(found[0], -found[1], accumulate=True)
