"""Classifying images and volumes with a vision transformer."""
