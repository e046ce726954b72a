"""What a rank calls to report to its agent."""
