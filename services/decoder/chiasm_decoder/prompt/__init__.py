"""Builds a prompt from a chat: the chat template, tokenization and media placeholder tokens.

This package runs on the event loop, which hands large inputs to helper threads. The engine thread never waits for it.
"""
