"""InternVL, as published and as converted: the nearest grid of tiles and a thumbnail, through InternViT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm_encoder.families import ImageLayout, Slots, VideoLayout, VideoLimits, vit
from chiasm_encoder.media.scan import Clip
from chiasm_encoder.media.tiles import Tile, TileSpec
from chiasm_kernels.modules import Mlp, load_layer_norm
from chiasm_kernels.reference import Kernels
from chiasm_kernels.weights import Weights

_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_VIDEO_FRAMES = 8
_TOWER_DEFAULTS = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu",
}


@dataclass(frozen=True)
class _Form:
    """The names in which the two forms differ."""

    towers: tuple[str, ...]
    projectors: tuple[str, ...]
    projector_parts: tuple[str, str, str]
    embeddings: tuple[str, str, str]  # patches, class token, positions
    layers: str
    block: dict[str, Any]
    qk_norms: tuple[str, str]
    default_norm: str
    frame_label: str


_PUBLISHED = _Form(
    towers=("vision_model",),
    projectors=("mlp1",),
    projector_parts=("0", "1", "3"),
    embeddings=("patch_embedding", "class_embedding", "position_embedding"),
    layers="encoder.layers",
    block={"scales": ("ls1", "ls2")},
    qk_norms=("attn.q_norm", "attn.k_norm"),
    default_norm="rms_norm",
    frame_label="Frame-",
)
_CONVERTED = _Form(
    towers=("vision_tower", "model.vision_tower"),
    projectors=("multi_modal_projector", "model.multi_modal_projector"),
    projector_parts=("layer_norm", "linear_1", "linear_2"),
    embeddings=("patch_embeddings.projection", "cls_token", "position_embeddings"),
    layers="encoder.layer",
    block={
        "norms": ("layernorm_before", "layernorm_after"),
        "qkv": ("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        "attention_out": "attention.projection_layer",
        "scales": ("lambda_1", "lambda_2"),
    },
    qk_norms=("attention.q_norm", "attention.k_norm"),
    default_norm="layer_norm",
    frame_label="Frame",
)


class Model:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        config, tower = checkpoint.config, _TOWER_DEFAULTS | checkpoint.config.get("vision_config", {})
        self._form = form = _PUBLISHED if config["model_type"] == "internvl_chat" else _CONVERTED
        # The published form's processor file, if it has one, describes a crop that its makers never use.
        processor = _IMAGENET | ({} if form is _PUBLISHED else checkpoint.preprocessing("image"))
        self._fewest = config.get("min_dynamic_patch", processor.get("min_patches", 1))
        self._most = (
            config.get("max_dynamic_patch", processor.get("max_patches", 12))
            if config.get("dynamic_image_size", True)
            else 1
        )
        self._has_thumbnail = config.get("use_thumbnail", True)
        self._tile_size, self._patch_size = (_side(tower[key]) for key in ("image_size", "patch_size"))
        if (
            config.get("ps_version", "v2") != "v2"
            or (config.get("force_image_size") or self._tile_size) != self._tile_size
        ):
            raise StartupError("InternVL is supported with ps_version v2, and force_image_size as the tower's size.")
        if not tower.get("use_mean_pooling", True):
            raise StartupError("An InternVL tower with a final norm (use_mean_pooling false) is not supported.")

        self.hidden_size: int = checkpoint.text_config["hidden_size"]
        self._kernels = kernels
        self._pixels = vit.Pixels(kernels, processor)
        self._side, self._shuffle = self._tile_size // self._patch_size, round(1 / config.get("downsample_ratio", 0.5))
        self._slots = Slots((self._side // self._shuffle) ** 2)

        width, patch = tower["hidden_size"], self._patch_size
        shape = vit.BlockShape(
            *(
                width,
                tower["intermediate_size"],
                tower["num_attention_heads"],
                tower["layer_norm_eps"],
                tower["hidden_act"],
            ),
            uses_rms=tower.get("norm_type", form.default_norm) == "rms_norm",
            qk_norms=form.qk_norms if tower.get("qk_normalization") or tower.get("use_qk_norm") else (),
            **form.block,
        )
        weights, projector = Weights(checkpoint).among(*form.towers), Weights(checkpoint).among(*form.projectors)
        embeddings, (patches, class_token, positions) = weights / "embeddings", form.embeddings
        self._embed_patches = vit.convolution(kernels, embeddings / patches, width, 3, patch, patch)
        self._start = kernels.activations(embeddings.get(positions, 1, self._side**2 + 1, width))
        self._start[:, :1] += kernels.activations(embeddings.get(class_token, 1, 1, width))
        depth = config.get("select_layer", config.get("vision_feature_layer", -1)) % (tower["num_hidden_layers"] + 1)
        self.pixel_bytes = shape.pixel_bytes(kernels, patch)
        self._blocks = [vit.Block(kernels, each, shape) for each in weights.layers(form.layers, depth)]

        merged, (norm, up, down) = width * self._shuffle**2, form.projector_parts
        self._projector_norm = load_layer_norm(kernels, projector / norm, merged)
        self._project = Mlp(
            vit.projection(
                kernels, projector, up, self.hidden_size, merged, activation=config.get("projector_hidden_act", "gelu")
            ),
            vit.projection(kernels, projector, down, self.hidden_size, self.hidden_size),
        )

    def lay_out(self, width: int, height: int, max_tiles: int | None) -> ImageLayout:
        most = max(1, min(self._most, max_tiles - self._has_thumbnail if max_tiles else self._most))
        grids = [
            (across, count // across)
            for count in range(min(self._fewest, most), most + 1)
            for across in range(1, count + 1)
            if not count % across
        ]
        columns, rows = grids[0]
        for across, down in grids:
            gain = abs(width / height - columns / rows) - abs(width / height - across / down)
            if gain > 0 or (gain == 0 and 2 * width * height > across * down * self._tile_size**2):
                columns, rows = across, down
        has_thumbnail = self._has_thumbnail and columns * rows > 1
        tiles = self._stretch(columns, rows).grid(self._tile_size)
        if has_thumbnail:
            tiles.append(self._stretch(1, 1))
        return ImageLayout(["<img>", *[self._slots] * len(tiles), "</img>"], tiles)

    def lay_out_video(self, clip: Clip, limits: VideoLimits) -> VideoLayout:
        count = min(_VIDEO_FRAMES, limits.frames, clip.frames)
        segments: list[str | Slots] = []
        for number in range(1, count + 1):
            segments += ["\n" * (number > 1) + f"{self._form.frame_label}{number}: <img>", self._slots, "</img>"]
        middles = [[(2 * index + 1) * clip.frames // (2 * count)] for index in range(count)]
        return VideoLayout(segments, middles, self._stretch(1, 1))

    def embed(self, tiles: Sequence[Tile], rebalance: Callable[[], None], depth: int | None = None) -> Sequence[Tensor]:
        patches = self._kernels.activations(vit.square_patches(self._pixels(tiles), self._patch_size))
        embedded = self._embed_patches(patches).unflatten(0, (len(tiles), -1))
        hidden = (torch.nn.functional.pad(embedded, (0, 0, 1, 0)) + self._start).flatten(
            0, 1
        )  # the class token is first
        for block in self._blocks[:depth]:
            block.update(hidden, vit.Scope.of_tiles(hidden, len(tiles)), rebalance)
        grid = hidden.unflatten(0, (len(tiles), -1))[:, 1:].unflatten(1, (self._side, self._side))
        return self._project(self._projector_norm(vit.merge_squares(grid, self._shuffle))).chunk(len(tiles))

    def _stretch(self, columns: int, rows: int) -> TileSpec:
        return TileSpec(((columns * self._tile_size, rows * self._tile_size),))


def _side(size: int | list[int]) -> int:
    return size if isinstance(size, int) else size[0]
