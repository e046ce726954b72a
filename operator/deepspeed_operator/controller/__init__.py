"""The operator: Kopf's watches fill a cache, a work queue picks a job, and `reconcile` decides."""
