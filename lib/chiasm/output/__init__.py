"""How a model's raw text comes apart into reasoning, answer and tool calls. Everything here is pure.

The decoder follows `thought.Thought` for stop strings, budgets and grammars. The gateway splits replies with
`parser.OutputParser`, which is built on the same class, so the two cannot disagree.
"""
