"""The decoder's Prometheus metrics."""

from collections.abc import Callable

from prometheus_client import Counter, Histogram

from chiasm.telemetry.metrics import BRIEF_SECONDS, SECONDS, Readings
from chiasm.v1.decoder_pb2 import DecoderLoadResponse

QUEUE = Histogram("chiasm_decoder_queue_seconds", "From a built prompt to the step that begins it.", buckets=SECONDS)
EMBEDDING_WAIT = Histogram(
    "chiasm_decoder_embedding_wait_seconds", "From asking for a file's embeddings to having all.", buckets=SECONDS
)
INTER_TOKEN = Histogram("chiasm_decoder_inter_token_seconds", "Between two tokens of a choice.", buckets=BRIEF_SECONDS)
PROMPT_TOKENS = Counter("chiasm_decoder_prompt_tokens", "Of prompts that got an answer.")
CACHED_TOKENS = Counter("chiasm_decoder_cached_tokens", "Of those, the tokens that the prefix cache supplied.")
GRAMMAR_COMPILES = Counter("chiasm_decoder_grammar_compiles", "Grammars that were not cached, and so were compiled.")

_LOAD = {
    "running": ("chiasm_decoder_sequences_running", "Sequences with KV blocks."),
    "waiting": ("chiasm_decoder_sequences_waiting", "Sequences with none."),
    "used_blocks": ("chiasm_decoder_kv_blocks_used", "KV blocks that sequences hold."),
    "total_blocks": ("chiasm_decoder_kv_blocks", "All KV blocks."),
    "generated_tokens": ("chiasm_decoder_generated_tokens_total", "Sampled tokens."),
    "preemptions": ("chiasm_decoder_preemptions_total", "Sequences that lost their blocks."),
    "embedding_bytes": ("chiasm_decoder_embedding_bytes", "Memory in use under --max-embedding-mib."),
    "buffered_bytes": ("chiasm_decoder_buffered_bytes", "Memory in use under --max-buffered-mib."),
}


def show_load(read: Callable[[], DecoderLoadResponse]) -> None:
    Readings(read, _LOAD)
