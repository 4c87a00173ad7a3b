"""Speed benchmarks of stancelab against baselines. See docs/performance.md."""
