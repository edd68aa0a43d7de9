"""The jobs that look after a dataset: compact, gc, verify and repair."""
