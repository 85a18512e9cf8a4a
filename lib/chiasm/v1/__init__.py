"""Stubs generated from proto/chiasm/v1 by `make proto`."""
