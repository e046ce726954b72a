"""The code that runs in a rank to report to its agent."""
