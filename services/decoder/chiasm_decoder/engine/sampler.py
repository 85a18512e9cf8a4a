"""Picks the next token of each sequence. Every adjustment is one indexed operation for the whole batch."""

import hashlib
import math
import struct
from collections.abc import Callable, Mapping
from collections.abc import Sequence as Series
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiasm_decoder.engine.interfaces import TokenMask
from chiasm_decoder.engine.sequence import Sequence
from chiasm_decoder.request import Request, SamplingParams
from chiasm_kernels.reference import Kernels, SamplingMetadata
from chiasm_kernels.transfers import Download, upload


class Sampled(NamedTuple):
    token_id: int
    logprobs: list[tuple[int, float]] | None  # if asked for: the token itself, then the most likely ones


class PendingSample:
    """It is queued on the device as it is made, and only `wait` waits for that."""

    def __init__(
        self, kernels: Kernels, logits: Tensor, sequences: list[Sequence], masks: Mapping[int, TokenMask]
    ) -> None:
        """`logits` has a row for each sequence, and is overwritten. `masks` are by row."""
        options = [sequence.request.options for sequence in sequences]
        self._counts = {row: each.top_logprobs for row, each in enumerate(options) if each.top_logprobs is not None}
        reporting = _beside(logits, list(self._counts))
        logprobs = logits[reporting].log_softmax(dim=-1) if self._counts else None

        _bias(logits, sequences)
        _penalize(logits, sequences)
        if masks:
            rows = _beside(logits, list(masks))
            logits[rows] = logits[rows].masked_fill(~_beside(logits, np.stack(list(masks.values()))), -math.inf)
        draws = SamplingMetadata(
            temperature=torch.tensor([each.temperature for each in options], dtype=torch.float32),
            top_k=torch.tensor([each.top_k for each in options]),
            top_p=torch.tensor([each.top_p for each in options], dtype=torch.float32),
            min_p=torch.tensor([each.min_p for each in options], dtype=torch.float32),
            keys=torch.tensor([_draw_key(sequence) for sequence in sequences]),
        )
        self.tokens = kernels.sample(logits, draws)

        results = [self.tokens]
        if logprobs is not None:
            ids = torch.cat([self.tokens[reporting, None], logprobs.topk(max(self._counts.values())).indices], dim=1)
            results += [ids, logprobs.gather(1, ids)]
        self._download = Download(results)

    def wait(self) -> list[Sampled]:
        tokens, *tops = (each.tolist() for each in self._download.wait())
        reports = {
            row: list(zip(ids, values, strict=True))[: count + 1]
            for (row, count), ids, values in zip(self._counts.items(), *tops, strict=True)
        }
        return [Sampled(token, reports.get(row)) for row, token in enumerate(tokens)]


def _beside(logits: Tensor, values: Any) -> Tensor:
    return upload(torch.as_tensor(values), logits.device)


def _draw_key(sequence: Sequence) -> int:
    place = struct.pack("<qqq", sequence.request.options.seed, sequence.choice, sequence.generated)
    return int.from_bytes(hashlib.blake2b(place, digest_size=8).digest(), signed=True)


def _bias(logits: Tensor, sequences: list[Sequence]) -> None:
    rows, tokens, biases = [], [], []
    columns: dict[tuple[Request, bool], tuple[NDArray[np.int64], NDArray[np.float32]]] = {}  # which choices share
    for row, sequence in enumerate(sequences):
        options = sequence.request.options
        is_too_short = sequence.generated < options.min_tokens
        if not (options.logit_bias or is_too_short):
            continue
        if (key := (sequence.request, is_too_short)) not in columns:
            own = {**options.logit_bias, **dict.fromkeys(options.stop_token_ids if is_too_short else (), -math.inf)}
            columns[key] = np.array(list(own), np.int64), np.array(list(own.values()), np.float32)
        rows.append(np.full(len(columns[key][0]), row))
        tokens.append(columns[key][0])
        biases.append(columns[key][1])
    if rows:
        row_index, token_index, amounts = (_beside(logits, np.concatenate(each)) for each in (rows, tokens, biases))
        logits.index_put_((row_index, token_index), amounts, accumulate=True)


def _penalize(logits: Tensor, sequences: list[Sequence]) -> None:
    """The repetition penalty counts the prompt too, as in transformers; the other two count only the answer."""

    def occurrences(
        penalty: Callable[[SamplingParams], float], neutral: float, with_prompt: bool = False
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
        row_index, token_index, amounts = (_beside(logits, column) for column in columns)
        return (row_index, token_index), amounts.float()

    # A token that occurs twice is assigned the same value twice, and is accumulated twice.
    if found := occurrences(lambda options: options.repetition_penalty, 1, with_prompt=True):
        where, factors = found
        logits[where] = torch.where(logits[where] > 0, logits[where] / factors, logits[where] * factors)
    if found := occurrences(lambda options: options.presence_penalty, 0):
        logits[found[0]] = logits[found[0]] - found[1]
    if found := occurrences(lambda options: options.frequency_penalty, 0):
        logits.index_put_(found[0], -found[1], accumulate=True)
