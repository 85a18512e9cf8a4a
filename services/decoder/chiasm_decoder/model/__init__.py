"""The language model: one transformer decoder, which an entry in `variants` configures for each family."""
