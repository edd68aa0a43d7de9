"""The sizes at which writers end, spill, page or merge what they hold.

None is part of the format. Use them as `thresholds.NAME`, so that a test can make them all tiny.
"""

SEGMENT_BYTES = 1 << 30
SEGMENT_ROWS = 1 << 22
"""A segment ends once it has this many bytes or rows."""

TAR_COLUMNS = 64
"""It also ends once it has this many columns in tars, which keeps its record small."""

STEP_BYTES = 16 << 20
STEP_ROWS = 1 << 16
"""A call with many samples writes this much at a time, so a segment may exceed its size by one step."""

BUFFERED_BYTES = 128 << 20
"""Unfinished chunks beyond this wait in a temporary file."""

QUEUED_VALUES = 4096
QUEUED_BYTES = 1 << 20
"""Values that come one by one are encoded together, once there are this many."""

OPEN_OVERLAYS = 4096
"""The pairs of a segment and a field that a writer has columns open for."""

INLINE_ROW_RUNS = 4
"""A map of rows with more runs is stored as a blob."""

INLINE_BLOB = 256 << 10
INLINE_BLOBS = 8 << 20
"""Blobs up to the first size share their folder's index object, until that has the second."""

INLINE_ATTRS = 4096
INLINE_SEGMENTS = 12 << 10
"""Bytes of attrs, and of segment records, that stay in the manifest itself."""

PAGE_BYTES = 32 << 10
"""Bytes of segment records in one page."""

RECENT_KEYS = 1 << 17
"""The appended ids that a writer remembers. It finds older ones in what it has stored."""

KEYS_CHECKED_EARLY = 4096
"""A call with more ids leaves it to the commit to find those that are taken."""

DRAFT_KEYS = 4096
"""A new segment with more ids stores them as a key run."""

KEYS_IN_MEMORY = 1 << 20
"""The entries of the key index that are sorted, searched or checked at one time."""

KEY_FAN_IN = 256
"""More key runs than this are merged in rounds, which bounds the requests."""

SMALL_KEY_RUN = 512
LARGE_KEY_RUN = 1 << 20
"""A commit always merges a run up to the first size, and never makes one over the second."""

FOLDED_LAYERS = 6
"""A commit folds a field's last overlays into one, once there are this many small ones."""

SMALL_OVERLAY = 16 << 10
LARGE_OVERLAY = 16 << 20
"""An overlay of up to the first size is always small, and a fold never makes one over the second."""

STREAMED_BYTES = 32 << 20
"""A value of more than this is copied in pieces."""
