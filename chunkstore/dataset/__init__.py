"""Reading, writing and maintaining datasets."""
