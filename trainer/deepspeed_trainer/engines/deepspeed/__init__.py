"""The `deepspeed` engine. Only `internals` uses private parts of DeepSpeed."""
