"""Finds a model's decoders, chooses one for each request, and fails over to another."""
