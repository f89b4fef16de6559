"""Timing operators and their peers, for `nibtile bench` and the project's benchmarks."""
