"""A discrete-event model of a service. The scheduler, the statistics and the autoscaler are the real ones."""
