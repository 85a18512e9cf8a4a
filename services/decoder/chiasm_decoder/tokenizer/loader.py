"""Loads a checkpoint's tokenizer. Where its makers ship only data and code of their own, ours reads the data."""

import base64
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import import_protobuf

from chiasm.errors import StartupError
from chiasm.models.checkpoint import Checkpoint
from chiasm_decoder.tokenizer.tokenizer import BYTE_OF

_LETTER_OF = {byte: letter for letter, byte in BYTE_OF.items()}

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # SentencePiece's kinds of piece

# How the tokenizers in tiktoken's format split text before they merge. The files do not say.
_CONTRACTION, _LEAD = "(?i:'s|'t|'re|'ve|'m|'ll|'d)", r"[^\r\n\p{L}\p{N}]?"
_NO_WORDS = r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = (rf"[{cases}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cases in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
MOONLIGHT_SPLIT = rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_CONTRACTION}?|{_NO_WORDS}"
GLM_SPLIT = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|{_NO_WORDS}"


def load_tokenizer(checkpoint: Checkpoint, size: int) -> Any:
    files, config = {path.name for path in checkpoint.folder.iterdir()}, checkpoint.read_json("tokenizer_config.json")
    try:
        if "tokenizer.json" in files:
            # AutoTokenizer would rebuild it as the class that its config names, and that label is often wrong.
            return PreTrainedTokenizerFast.from_pretrained(checkpoint.folder, trust_remote_code=False)
        if "vocab.json" in files:
            return AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        listed = {int(i): entry for i, entry in config.get("added_tokens_decoder", {}).items()}
        if "tokenizer.model" in files and config.get("tokenizer_class") == "ChatGLM4Tokenizer":
            backend = _from_tiktoken((checkpoint.folder / "tokenizer.model").read_bytes(), listed, GLM_SPLIT)
            backend.post_processor = _starting_with(backend, "[gMASK]", "<sop>")
        elif "tokenizer.model" in files:
            backend = _from_sentencepiece((checkpoint.folder / "tokenizer.model").read_bytes(), listed, config)
        elif "tiktoken.model" in files:
            backend = _from_tiktoken((checkpoint.folder / "tiktoken.model").read_bytes(), listed, MOONLIGHT_SPLIT)
        elif checkpoint.is_dummy:
            backend, config = _stand_in(checkpoint, size), {"eos_token": "<|im_end|>"}
        else:
            raise FileNotFoundError("it has no tokenizer.json, vocab.json, tokenizer.model or tiktoken.model")
    except Exception as error:  # transformers reports a bad tokenizer with many kinds of exception
        raise StartupError(f"Cannot load the tokenizer of {checkpoint.name}: {error}") from error

    named = {name: _content(config[name]) for name in ("bos_token", "eos_token") if config.get(name)}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)


def _from_sentencepiece(data: bytes, listed: Mapping[int, Any], config: Mapping[str, Any]) -> Tokenizer:
    """Read as a plain protobuf, because the library itself refuses InternLM2's vocabulary for its NUL piece."""
    proto = import_protobuf().ModelProto.FromString(data)
    spec = proto.normalizer_spec
    if proto.trainer_spec.model_type != proto.trainer_spec.BPE or spec.precompiled_charsmap:
        raise ValueError("only SentencePiece BPE with no normalization is supported")
    pieces = {i: piece for i, piece in enumerate(proto.pieces) if i not in listed}  # chat markers overwrite pieces
    ranks = {piece.piece: -piece.score for piece in pieces.values() if piece.type == _NORMAL}
    unknown = proto.pieces[proto.trainer_spec.unk_id].piece
    tokenizer = _bpe(
        {i: piece.piece for i, piece in pieces.items()}, listed, ranks, byte_fallback=True, unk_token=unknown
    )

    spaces = [normalizers.Replace(Regex("^ +| +$|(?<= ) +"), "")] * spec.remove_extra_whitespaces
    prefix = [normalizers.Prepend(_SPACE)] * spec.add_dummy_prefix
    tokenizer.normalizer = normalizers.Sequence([*spaces, *prefix, normalizers.Replace(" ", _SPACE)])
    first_space = [decoders.Strip(" ", left=1)] * spec.add_dummy_prefix
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *first_space]
    )
    tokenizer.add_special_tokens([piece.piece for piece in pieces.values() if piece.type in (_UNKNOWN, _CONTROL)])
    whole = [piece.piece for piece in pieces.values() if piece.type == _USER_DEFINED]
    tokenizer.add_tokens([AddedToken(piece, normalized=_SPACE in piece) for piece in whole])
    if config.get("add_bos_token", True) and config.get("bos_token"):
        tokenizer.post_processor = _starting_with(tokenizer, _content(config["bos_token"]))
    return tokenizer


def _from_tiktoken(data: bytes, listed: Mapping[int, Any], pattern: str) -> Tokenizer:
    lines = (line.split() for line in data.splitlines() if line)
    pieces = {int(rank): "".join(map(_LETTER_OF.__getitem__, base64.b64decode(piece))) for piece, rank in lines}
    tokenizer = _bpe(pieces, listed, {piece: rank for rank, piece in pieces.items()}, ignore_merges=True)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _stand_in(checkpoint: Checkpoint, size: int) -> Tokenizer:
    """For random weights: a token for each byte, and a number for each token that is left."""
    vision = checkpoint.family.vision
    special = ["<|im_start|>", "<|im_end|>", *sorted(set(vision.slot_tokens.values()) if vision else ())]
    listed = {i: {"content": text} for i, text in enumerate(special, 256)}
    tokenizer = _bpe({i: _LETTER_OF.get(i, f"{_LETTER_OF[32]}{i}") for i in range(size)}, listed, {})
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _bpe(pieces: dict[int, str], listed: Mapping[int, Any], ranks: Mapping[str, float], **options: Any) -> Tokenizer:
    """Both formats merge whichever neighbours make the best-ranked piece, so every way to make a piece is a merge."""
    pieces = pieces | {i: entry["content"] for i, entry in listed.items()}
    vocabulary = {pieces.get(i, f"<|unused_{i}|>"): i for i in range(max(pieces) + 1)}
    halves = (
        (piece[:cut], piece[cut:]) for piece in sorted(ranks, key=ranks.__getitem__) for cut in range(1, len(piece))
    )
    tokenizer = Tokenizer(
        models.BPE(vocabulary, [pair for pair in halves if pair[0] in ranks and pair[1] in ranks], **options)
    )
    added = [
        AddedToken(entry["content"], special=entry.get("special", True), normalized=False) for entry in listed.values()
    ]
    tokenizer.add_tokens(added)
    return tokenizer


def _starting_with(tokenizer: Tokenizer, *tokens: str) -> Any:
    ids = [(token, tokenizer.token_to_id(token)) for token in tokens]
    return processors.TemplateProcessing([*tokens, "$A"], special_tokens=ids)


def _content(token: str | Mapping[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]
