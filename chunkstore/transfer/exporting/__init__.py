"""Writes samples as new WebDataset shards."""
