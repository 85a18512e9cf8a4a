"""Every figure in docs/performance.md. Each module is one section, with a `measure(run)` that returns a table."""
