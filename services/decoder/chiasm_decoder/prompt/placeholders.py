"""Puts media into a rendered prompt: its markers, its embedding slots and their positions."""

import re
from array import array
from collections.abc import Collection
from itertools import groupby

from chiasm.errors import InvalidRequestError
from chiasm.media import kind_of
from chiasm.models.registry import Vision
from chiasm_decoder.encoder_client import Item
from chiasm_decoder.request import Prompt, Span


def lay_out(text: str, vision: Vision, items: list[Item], *, for_people: bool = False) -> str:
    """Replace each placeholder with its item's markers and units: one token for each, or for people a count."""
    kinds = {placeholder: kind for kind, own in vision.placeholders.items() for placeholder in own}
    pieces = re.split(f"({'|'.join(map(re.escape, kinds))})", text)
    if [kinds[placeholder] for placeholder in pieces[1::2]] != [kind_of(item.media) for item in items]:
        raise InvalidRequestError(
            f"The chat template made room for {len(pieces) // 2} pictures or videos, and the request has "
            f"{len(items)}, or has them in another order. Try them in a user's message.",
            param="messages",
        )
    for index, item in enumerate(items):
        token = vision.slot_tokens[kind_of(item.media)]
        pieces[2 * index + 1] = ""
        for is_text, run in groupby(item.plan.layout, key=lambda segment: not segment.slots):
            segments = list(run)
            units = f"{token}×{sum(each.slots for each in segments)}" if for_people else token * len(segments)
            pieces[2 * index + 1] += "".join(each.text for each in segments) if is_text else units
    return "".join(pieces)


def fill(token_ids: list[int], slot_ids: Collection[int], items: list[Item]) -> Prompt:
    """Expand each unit's one token to all its slots."""
    segments = (segment for item in items for segment in item.plan.layout if segment.slots)
    units = zip((unit for item in items for unit in item.slots), segments, strict=True)
    filled, spans, positions = array("i"), [], array("i")
    origin = free = 0  # where the current grid began, and the next position that nothing has used
    for token_id in token_ids:
        count, grid = 1, None
        if token_id in slot_ids:
            unit, segment = next(units)
            count, grid = segment.slots, segment.grid if segment.HasField("grid") else None
            spans.append(Span(len(filled), len(filled) + count, unit))
        filled += array("i", [token_id]) * count
        if grid is None:
            positions.extend(position for position in range(free, free + count) for _ in range(3))
            free += count
        else:
            origin = origin if grid.shares_origin else free
            positions.extend(origin + step for i in range(count) for step in (grid.time, *divmod(i, grid.columns)))
            free = max(free, max(positions[-3:]) + 1)
    return Prompt(filled, spans, positions, free - len(filled), max(item.row_bytes for item in items))
