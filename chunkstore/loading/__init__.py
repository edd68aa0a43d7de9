"""Epoch order, the loader and mixes."""
