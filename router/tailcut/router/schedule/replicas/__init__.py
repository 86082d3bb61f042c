"""The scheduler's picture of the fleet: what runs on each replica, and how much more each can take."""
