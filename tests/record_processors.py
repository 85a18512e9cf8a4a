"""Rewrites tests/recorded_prompts.json with what transformers' own processors give.

They need torchvision, which Chiasm does without. In an environment that has it, with av and num2words:

    python -m tests.record_processors
"""

import io
import json
import tempfile
from pathlib import Path

import numpy as np
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from tests.support.families import CHATS, CLIPS, VISION_FAMILIES, sample
from tests.support.videos import clip_frames

SAMPLING = {"qwen2_vl": {"fps": 2}, "qwen2_5_vl": {"fps": 2}, "glm4v": {}, "internvl": {"num_frames": 8}, "smolvlm": {}}


def render(processor, turns):
    def part(content):
        return (
            {"type": "text", "text": content} if isinstance(content, str) else {"type": "image" if content else "video"}
        )

    messages = [{"role": role, "content": list(map(part, parts))} for role, *parts in turns]
    return processor.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def record(family, processor):
    for name, turns in CHATS.items():
        images = [Image.open(io.BytesIO(part)) for turn in turns for part in turn if isinstance(part, bytes)]
        yield (
            name,
            {
                "ids": processor(text=render(processor, turns), images=images or None, return_tensors="pt")[
                    "input_ids"
                ][0].tolist()
            },
        )
    for name, (count, rate) in CLIPS.items():
        try:
            inputs = processor(
                text=render(processor, [("user", None, "What happens?")]),
                videos=[np.stack(clip_frames(count))],
                video_metadata=[VideoMetadata(count, fps=rate, duration=count / rate)],
                do_sample_frames=True,
                return_tensors="pt",
                **SAMPLING[family],
            )
        except (ValueError, ZeroDivisionError) as error:
            print(f"transformers refuses {name!r} for {family}: {error}")
            continue
        pixels = inputs.get("pixel_values_videos", inputs.get("pixel_values"))
        layout = {key: inputs[key].tolist() for key in ("video_grid_thw", "second_per_grid_ts") if key in inputs}
        yield name, {"ids": inputs["input_ids"][0].tolist(), "pixels": sample(pixels), "layout": layout}


if __name__ == "__main__":
    lines = []
    for family, save in VISION_FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            processor = transformers.AutoProcessor.from_pretrained(save(Path(folder)))
        lines += [
            f'"{family}: {name}": {json.dumps(result, separators=(",", ":"))}'
            for name, result in record(family, processor)
        ]
    Path(__file__).with_name("recorded_prompts.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
