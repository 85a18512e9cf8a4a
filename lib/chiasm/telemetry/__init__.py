"""Logs, metrics and traces. None of them may contain an API key, a prompt, an answer or media."""
