"""The step loop, on a thread of its own: scheduler, paged KV cache, model runner and sampler."""
