"""Builds a corpus from tables: benchmarks, labels and coders, near duplicates, and cross-validation folds."""
