"""A language model that is shown images and videos."""
