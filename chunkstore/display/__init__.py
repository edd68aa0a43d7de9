"""Datasets as text, HTML and frames."""
