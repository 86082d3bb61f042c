"""The router. Start at `request/path.py`; docs/architecture.md has the map and the glossary.

Private: nothing in this package is a stable interface.
"""
