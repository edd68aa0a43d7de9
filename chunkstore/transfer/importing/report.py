"""What an import tells its caller."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class ImportReport:
    samples: int = 0
    """The samples that were added; or, if `unchanged`, those that the same shards gave before."""
    shards: int = 0
    skipped: int = 0
    """Members that are not samples: folders, litter, and links that lead nowhere."""
    duplicates: int = 0
    """New samples with the id of an earlier one."""
    errors: list[str] = field(default_factory=list)
    """Each shard that was left out, wholly or in part, and why."""
    nbytes: int = 0
    unchanged: bool = False
    """Whether the dataset had all of it already."""
    resumed: int = 0
    """The shards that an interrupted import had finished."""
    splits: dict[str, int] = field(default_factory=dict)
    """The samples of each split, if there are splits."""
