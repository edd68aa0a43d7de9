"""Turns shards and image folders into segments, and commits them."""
