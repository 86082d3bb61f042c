"""The InferenceService: its fields, its status, and what follows from them for a router and a worker."""
