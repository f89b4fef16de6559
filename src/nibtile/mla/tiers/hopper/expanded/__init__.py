"""Prefill's expanded form: one kernel expands the cache, and another attends."""
