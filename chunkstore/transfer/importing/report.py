"""What an import tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ImportReport:
    """What `import_tars` or `import_folder` added, and what it left out."""

    samples: int = 0
    """The samples that were added; or, if `unchanged`, those that the same shards gave before."""
    shards: int = 0
    """The shards that those samples came from."""
    skipped: int = 0
    """Members that are not samples: folders, litter, and links that lead nowhere."""
    duplicates: int = 0
    """New samples with the id of an earlier one."""
    errors: list[str] = field(default_factory=list)
    """Each shard that was left out, wholly or in part, and why."""
    nbytes: int = 0
    """The size of what was read: the plain tars, or the files of a folder."""
    unchanged: bool = False
    """Whether the dataset had all of it already."""
    resumed: int = 0
    """The shards that an interrupted import had finished."""
    splits: dict[str, int] = field(default_factory=dict)
    """The samples of each split, if there are splits."""
    layout: str | None = None
    """How `import_folder` read the tree: one of the values of its `layout`."""
