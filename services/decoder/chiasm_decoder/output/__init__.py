"""Turns sampled tokens into text: detokenizing, stop strings and thinking budgets."""
