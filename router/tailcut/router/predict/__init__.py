"""Output length from the prompt: features, the model, its training and its evaluation.

Private: nothing in this package is a stable interface.
"""
