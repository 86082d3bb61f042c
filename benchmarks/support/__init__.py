"""What the benchmarks share: their traffic, the rules that they compare with, and stand-in servers."""
