"""Searches, with the simulator, for the cheapest service that meets an objective on some traffic.

`gpus.py` has what may be bought, `trial.py` runs one fleet, `search.py` chooses among fleets, and `advice.py`
puts the result in words and in an InferenceService.
"""
