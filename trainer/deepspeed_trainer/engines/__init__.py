"""Engines run a training step on many ranks. Each has an `EngineSpec` in `registry`."""
