"""The operator. Kopf fills a cache, a queue picks a job, and a pure function decides."""
