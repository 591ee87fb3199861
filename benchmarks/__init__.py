"""Benchmarks and tuning tools. Run them from the root of the repository."""
