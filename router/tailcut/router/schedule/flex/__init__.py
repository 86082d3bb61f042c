"""Work that runs only on time that standard requests leave. Start at `tier.py`."""
