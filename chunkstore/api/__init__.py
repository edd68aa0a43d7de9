"""The public classes and functions for datasets. They are thin, and carry the public docstrings."""
