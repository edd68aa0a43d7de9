"""Makes datasets and files of a dataset: copy, derive, export and restore."""
