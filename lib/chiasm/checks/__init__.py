"""Checks that compare what two servers show a model, and what it says. `chiasm check` and the operator run them."""
