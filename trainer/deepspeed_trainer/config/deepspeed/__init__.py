"""`spec.deepspeed` beside `spec.train`."""
