"""Rollout checks, which compare two servers' prompts and answers. `chiasm check` and the operator run them."""
