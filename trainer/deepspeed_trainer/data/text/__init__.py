"""Tokenization of texts and conversations, for any workload."""
