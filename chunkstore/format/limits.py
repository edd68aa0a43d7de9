"""The limits of the format. Writers refuse more, and readers take more for damage."""

RESERVED_FIELDS = ("__key__", "__url__", "__pad__", "__source__")
"""Names that readers give to a sample themselves. No stored field has one."""

MAX_FIELDS = 1000
"""Fields in one dataset."""

MAX_NAME = 1024
"""Bytes in the name of a field, a split or a saved view."""

MAX_KEY = 65536
"""Bytes in an id."""

MAX_RANK = 32
"""Axes of one array."""

MAX_NESTING = 500
"""Depth of a dict or list value."""

MAX_SEGMENT_ROWS = 1 << 26
"""Samples in one segment, and so in one imported shard."""

MAX_SEGMENT_SPAN = (1 << 31) - 1
"""Row numbers that one segment covers, those of deleted rows included."""

MAX_CHUNK_SIZE = 1 << 30

MAX_BLOCK = 256 << 10
"""Bytes under one checksum, before compression."""

MAX_VERSION = 10**10 - 1
