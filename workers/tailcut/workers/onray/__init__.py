"""A service's workers on Ray Serve.

Serve places, checks and restarts replicas, and each replica holds one engine. Tokens never pass through Ray,
whose proxy costs about 30 times a plain relay: replicas announce their engines, and the router calls those.
"""
