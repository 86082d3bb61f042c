"""Reads the files that a running service needs: manifests and API keys. `text.py` opens every user's file."""
