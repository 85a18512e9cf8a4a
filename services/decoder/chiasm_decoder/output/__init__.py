"""Turns sampled tokens into text: detokenizing, stop strings and thinking budgets.

The engine thread runs this for every token. `replay` runs before a resumed request reaches the engine, and
`format_detection` at start-up.
"""
