"""Builds a prompt from a chat: the chat template, tokenization and media placeholders."""
