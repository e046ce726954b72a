"""The host and the container: processes, ports, memory and a small HTTP server."""
