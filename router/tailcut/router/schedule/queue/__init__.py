"""The requests that wait: in what order they are offered a replica, and which are refused."""
