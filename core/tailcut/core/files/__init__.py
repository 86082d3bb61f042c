"""Readers of users' files. Each names the cause, and the line where it can, of what it cannot read."""
