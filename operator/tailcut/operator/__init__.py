"""The Kubernetes operator: an InferenceService in, its children and its status out.

Private: nothing in this package is a stable interface.
"""
