"""Tiny checkpoints of the real architectures, with random weights and a byte-level tokenizer."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = ["<|end|>", "<|im_start|>", "<|im_end|>", "<image>", "<fake_token_around_image>", "<global-img>"]
END, _, END_OF_TURN, IMAGE, *_ = range(256, 256 + len(SPECIAL_TOKENS))
VOCABULARY = 272

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

TEXT_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}


def save_tokenizer(folder, template=TEMPLATE, special_tokens=SPECIAL_TOKENS):
    """Token n is byte n."""
    printable = [byte for byte in range(256) if chr(byte) in pre_tokenizers.ByteLevel.alphabet()]
    others = [byte for byte in range(256) if byte not in printable]
    vocabulary = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(others)}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)


def randomized(model, seed):
    """Unlike the usual start, this makes biases and norms matter, and attention sharp."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        scale = 1.5 / parameter[0].numel() ** 0.5 if parameter.ndim > 1 else 0.3
        offset = "norm" in name and name.endswith("weight")
        parameter.data = torch.randn(parameter.shape, generator=generator) * scale + offset
    return model.eval()


def save_text_model(folder, model_type="llama", seed=0, **changes):
    config = transformers.AutoConfig.for_model(model_type, **TEXT_SIZES | changes)
    randomized(transformers.AutoModelForCausalLM.from_config(config), seed).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def save_vision_model(folder, seed=0, **processor):
    """Idefics3 with tiles of 48 pixels and 9 slots, up to three across."""
    tower = {"hidden_size": 40, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config={"model_type": "llama", **TEXT_SIZES},
        vision_config={**tower, "image_size": 48, "patch_size": 8},
        image_token_id=IMAGE,
        pad_token_id=None,
        scale_factor=2,
    )
    randomized(transformers.Idefics3ForConditionalGeneration(config), seed).save_pretrained(folder)
    save_tokenizer(folder)
    sizes = {"size": {"longest_edge": 144}, "max_image_size": {"longest_edge": 48}}
    edit_json(folder / "preprocessor_config.json", image_processor_type="Idefics3ImageProcessor", **sizes | processor)
    edit_json(folder / "processor_config.json", processor_class="Idefics3Processor", image_seq_len=9)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
