"""Data for any workload: file readers, tokenization, sample order, splits and loading."""
