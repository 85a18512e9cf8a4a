"""Logs, metrics and traces. None of them holds a key, a prompt, an answer or media."""
