"""What a run records: metrics.jsonl, experiment trackers, histograms and profiles."""
