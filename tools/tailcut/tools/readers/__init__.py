"""Reads users' traffic: traces, prompt files and logs. Start at `traffic.py`.

Each reader names the cause of what it cannot read, and the line where it can.
"""
