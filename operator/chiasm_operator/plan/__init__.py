"""Computes what a model's resources should be from what is observed. Everything here is pure."""
