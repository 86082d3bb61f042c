"""The names of the service tiers, as requests, logs and statistics spell them."""

STANDARD = "standard"
FLEX = "flex"
"""Work that runs only on spare time."""
IDLE = "idle"
TIERS = (STANDARD, FLEX, IDLE)
"""What a replica's time goes to."""
