"""The public functions that the `stancelab` package exports."""
