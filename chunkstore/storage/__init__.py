"""The places that keep bytes."""
