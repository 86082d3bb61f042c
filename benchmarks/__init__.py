"""The comparisons behind the figures in docs/. `make bench` runs them; they are not part of the package."""
