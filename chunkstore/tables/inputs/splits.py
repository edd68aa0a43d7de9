"""Tells the names of splits from those of other folders and files."""

from __future__ import annotations

import re
from collections.abc import Sequence

_SPLIT_WORDS = {
    "train", "training", "trainval", "val", "valid", "validation", "dev", "eval", "test", "testing",
}  # fmt: skip
CONTAINER_WORDS = {
    "image", "images", "img", "imgs", "jpegimages", "jpg", "jpeg", "png", "photos", "pics", "pictures",
    "data", "dataset", "files", "set", "split", "seg", "audio", "wav", "wavs", "clips", "video", "videos",
}  # fmt: skip
"""Words that say nothing of what a folder's files hold."""
_HUB_SHARD = re.compile(r"(\w+)-[0-9]{5}-of-[0-9]{5}\b.*")


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def is_split(name: str) -> bool:
    """Whether a folder is named like one. `train`, `val2017` and `Test Set` are; `bullet_train` is not."""
    words = set(_words(name)) - CONTAINER_WORDS
    return bool(words) and words <= _SPLIT_WORDS


def split_of(steps: Sequence[str]) -> str | None:
    """A table's split, by its path: `train/0.csv`, `train-00000-of-00002.parquet` or `en_test.csv`."""
    *folders, name = steps
    for folder in folders:
        if is_split(folder) and "=" not in folder:
            return folder
    shard = _HUB_SHARD.fullmatch(name)
    if shard and _SPLIT_WORDS.intersection(_words(shard[1])):
        return shard[1]
    found = _SPLIT_WORDS.intersection(_words(name))
    return found.pop() if len(found) == 1 else None


def splits_of(paths: Sequence[Sequence[str]]) -> list[str | None]:
    """The split of each. Beside `train-00000-of-00002`, any other name in that form is a split's too."""
    splits = list(map(split_of, paths))
    stems = [shard and shard[1] for shard in (_HUB_SHARD.fullmatch(steps[-1]) for steps in paths)]
    if any(split and split == stem for split, stem in zip(splits, stems, strict=True)):
        return [split or stem for split, stem in zip(splits, stems, strict=True)]
    return splits
