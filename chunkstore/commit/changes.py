"""What one commit does to a dataset."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from chunkstore.format.manifest import Field, Manifest
from chunkstore.format.rows import Ints
from chunkstore.format.segment import Segment
from chunkstore.write.folder_writer import Written
from chunkstore.write.layout import Layout
from chunkstore.write.segment_writer import Draft

Mode = Literal["create", "overwrite", "edit"]


@dataclass
class Edit:
    """Changes to one segment."""

    id: bytes
    segment: Segment | None
    """As the writer saw it, unless it is one of the writer's own drafts."""
    overlays: list[Written] = field(default_factory=list)
    deleted: Ints = field(default_factory=lambda: np.zeros(0, np.int64))


@dataclass(kw_only=True)
class Change:
    operation: str
    message: bytes = b""
    base: Manifest | None
    """The version that the writer started from."""
    mode: Mode
    """Without a base, `edit` creates the dataset, or adds to one that has appeared meanwhile."""
    layout: Layout
    drafts: list[Draft] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    """Fields to have, in this order, even with no value."""
    dropped: list[str] = field(default_factory=list)
    old_attrs: dict[str, Any] = field(default_factory=dict)
    attrs: dict[str, Any] = field(default_factory=dict)
    """Of these, only what differs from `old_attrs` is set or removed."""
    fills: bool = False
    """Whether it counts on the samples being those of the base."""
    duplicates: Literal["refuse", "count", "ignore"] = "refuse"
