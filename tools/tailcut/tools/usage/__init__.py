"""Tenants' usage over a period, from the counters that Prometheus has kept."""
