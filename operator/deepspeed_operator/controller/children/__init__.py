"""The manifests of the objects that a job owns."""
