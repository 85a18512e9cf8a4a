"""The decoder service: builds prompts, schedules them over a paged KV cache and runs the language model."""
