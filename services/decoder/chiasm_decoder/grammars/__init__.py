"""Structured output: holds an answer to a JSON schema or to tool calls, with llguidance.

A client's schema decides what compiling costs, and what each token's mask costs. So both run in worker processes
(`matcher`), never on the engine's thread or the event loop.
"""
