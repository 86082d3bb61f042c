"""Benchmarks on a clock of their own. Their figures do not depend on how fast the machine is."""
