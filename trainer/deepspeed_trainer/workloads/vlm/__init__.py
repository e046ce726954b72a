"""A vision-language model for images and videos."""
