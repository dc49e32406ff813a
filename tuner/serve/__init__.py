"""`tuner serve` and its client."""
