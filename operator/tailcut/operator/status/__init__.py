"""What the operator reports, as pure functions of what it has seen."""
