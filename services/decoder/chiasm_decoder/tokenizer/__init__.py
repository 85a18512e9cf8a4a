"""Loads a checkpoint's tokenizer, and converts between text and tokens. Every thread shares one `Tokenizer`."""
