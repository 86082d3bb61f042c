"""What `simulate`, `bench` and `plan` share: what is asked, when it arrives, and the report."""
