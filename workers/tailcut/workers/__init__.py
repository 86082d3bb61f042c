"""Engines behind the OpenAI API, and the fleet that hosts them as local processes.

Private: nothing in this package is a stable interface.
"""
