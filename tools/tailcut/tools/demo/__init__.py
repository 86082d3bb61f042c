"""`make demo`: a race on simulated GPUs, and then a real small model."""
