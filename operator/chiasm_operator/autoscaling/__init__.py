"""Polls the load of a model's pods and recommends replica counts."""
