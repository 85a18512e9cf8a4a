"""The `chiasm` command."""
