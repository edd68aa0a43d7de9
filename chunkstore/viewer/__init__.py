"""The read-only browser page behind `chunkstore view`."""
