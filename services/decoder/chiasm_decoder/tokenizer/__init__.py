"""Loads a checkpoint's tokenizer, and converts between text and tokens."""
