"""Random access, checksums and versions for WebDataset samples, on any storage."""
