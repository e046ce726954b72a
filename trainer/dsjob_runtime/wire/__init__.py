"""The messages between the operator, the launcher and the agents, and their transport."""
