"""Benchmarks. Run them from the repository's root, as `python -m benchmarks.mla`."""
