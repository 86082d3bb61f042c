"""Why the slowest requests are slow. `tailcut explain` and the live page both show it."""
