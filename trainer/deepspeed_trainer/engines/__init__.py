"""Ways to run a step on many ranks."""
