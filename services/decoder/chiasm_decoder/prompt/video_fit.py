"""How videos give way when a prompt is too long for the context."""

from chiasm_decoder.encoder_client import Item

_SMALLEST_UNIT = 128  # slots, the least that Qwen's makers give a pair of frames


def shrink_videos(items: list[Item], excess: int) -> list[Item]:
    """Tightens the limits in each video's media, and returns those that must be planned again.

    Resolution goes first, where the model lets it, and then frames. A call halves at most, because markers go too.
    """
    videos = [item for item in items if item.plan.frames]
    kept = max(0.5, 1 - excess / max(1, sum(count for video in videos for count in video.slots.values())))
    changed = []
    for video in videos:
        media, unit = video.media, next(segment for segment in video.plan.layout if segment.slots)
        # Held from now on: with fewer frames, GLM would make each one larger.
        unit_slots = min(unit.slots, media.max_unit_slots or unit.slots) if unit.HasField("grid") else 0
        if unit_slots > _SMALLEST_UNIT:
            media.max_unit_slots = max(_SMALLEST_UNIT, int(unit_slots * kept))
        elif video.plan.frames > 1:
            media.max_unit_slots, media.max_frames = unit_slots, max(1, int(video.plan.frames * kept))
        else:
            continue
        changed.append(video)
    return changed
