"""Benchmarks of real processes on the real clock. Compare their figures only within one run."""
