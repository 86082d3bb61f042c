"""How many replicas each pool should have. Nothing here does I/O: the simulator runs it as it is."""
