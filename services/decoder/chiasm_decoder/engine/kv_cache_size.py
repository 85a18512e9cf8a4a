"""Chooses the context length and the KV cache size. Memory is calculated; there is no profiling run."""

import logging
from typing import NamedTuple

from chiasm.errors import StartupError
from chiasm.settings import DecoderOptions
from chiasm.system.resources import GIB, require_memory

log = logging.getLogger(__name__)

_CPU_CACHE_LIMIT = 4 * GIB


class KvCacheSize(NamedTuple):
    """The context length that a decoder serves, and the number of blocks in its KV cache."""

    context: int  # tokens; one sequence of this length always fits
    blocks: int


def choose_context(options: DecoderOptions, longest: int, reason: str) -> int:
    """Returns --max-model-len, or by default `longest`, the longest context that the model supports.

    `reason` says why `longest` is less than the model's config claims, and is empty if it is not.
    """
    if (options.max_model_len or 0) > longest:
        limit = f"this model takes at most {longest} tokens" + (f": {reason}" if reason else "")
        raise StartupError(f"--max-model-len is {options.max_model_len}, and {limit}.")
    if reason and not options.max_model_len:
        log.warning("The context is limited to %d tokens: %s", longest, reason)
    return options.max_model_len or longest


def plan_kv_cache(
    options: DecoderOptions, context: int, block_bytes: int, free: int, gpu_total: int | None
) -> KvCacheSize:
    """Sizes the KV cache from --kv-cache-tokens, or else from free memory. Raises StartupError if it cannot fit.

    `free` is the bytes left after loading the weights and, on a GPU, after reserving a step's working memory.
    `gpu_total` is None on a CPU, where the default is a quarter of `free`, at most 4 GiB, but at least one full
    context.
    """
    block_size = options.block_size
    if options.kv_cache_tokens:
        blocks = -(-options.kv_cache_tokens // block_size)
        require_memory(blocks * block_bytes, free, "the KV cache", "Lower --kv-cache-tokens.")
        if blocks * block_size < context and options.max_model_len:
            raise StartupError(
                f"--kv-cache-tokens {options.kv_cache_tokens} cannot hold one request of --max-model-len {context}."
            )
        if blocks * block_size < context:
            context = blocks * block_size
            log.warning("The context is limited to %d tokens, which is all that --kv-cache-tokens holds", context)
        return KvCacheSize(context, blocks)

    needed = -(-context // block_size) * block_bytes
    purpose = f"the KV cache of one context of {context} tokens"
    if gpu_total is None:
        require_memory(needed, free, purpose, "Lower --max-model-len.")
        return KvCacheSize(context, max(needed, min(free // 4, _CPU_CACHE_LIMIT)) // block_bytes)
    allowed = max(0, free - int(gpu_total * (1 - options.gpu_memory_utilization)))
    require_memory(needed, allowed, purpose, "Lower --max-model-len, or raise --gpu-memory-utilization.")
    return KvCacheSize(context, allowed // block_bytes)
