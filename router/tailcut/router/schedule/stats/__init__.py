"""The totals that a router publishes. They influence the autoscaler, and never a request."""
