"""From the bytes of a shard to members and samples. Nothing here knows a dataset."""
