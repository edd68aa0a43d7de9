"""Reads a tree of media: which folders are splits, which are classes, and which files make one sample."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from chunkstore.checks import check_choice
from chunkstore.codecs.kinds import FieldType
from chunkstore.codecs.media import medium_of_name
from chunkstore.errors import ShardError, UsageError
from chunkstore.format.limits import RESERVED_FIELDS
from chunkstore.format.segment import Shape
from chunkstore.storage import paths
from chunkstore.storage.listing import Steps, refuse_dataset, walk
from chunkstore.storage.place import Place
from chunkstore.storage.urls import redact
from chunkstore.tables.inputs.splits import CONTAINER_WORDS, is_split

TreeLayout = Literal["classes", "splits/classes", "classes/splits", "splits", "flat"]
"""What the folders stand for, from the top down. Deeper folders are only a part of the id."""
TREE_LAYOUTS: tuple[TreeLayout, ...] = get_args(TreeLayout)

LABEL = "cls"

_JPEG = {"jpg", "jpeg", "jfif", "jpe", "jif", "pjpeg"}
_IMAGES = _JPEG | {
    "png", "apng", "webp", "bmp", "gif", "tif", "tiff", "ppm", "pgm", "pbm", "pnm", "tga", "avif", "jp2",
    "j2k", "heic", "heif", "jxl",
}  # fmt: skip
METADATA = ("metadata.csv", "metadata.jsonl", "metadata.parquet")
"""The tables that describe the files beside them."""
_ANNOTATION_WORDS = {
    "mask", "masks", "label", "labels", "annotation", "annotations", "segmentation", "segmentations", "gt",
    "depth",
}  # fmt: skip
"""Such a folder usually holds a second picture of each sample."""
_SHARD_NUMBER = re.compile(r"0000[0-9]+")
"""img2dataset names its folders so."""
_NAMED_IN_A_NOTE = 5


class TreeSample(NamedTuple):
    key: str
    urls: dict[str, str]
    """The file of each field. The image is first."""
    label: int | None
    cells: tuple[tuple[str, FieldType, bytes, Shape | None], ...] = ()
    """The fields that a table gives it, encoded."""


@dataclass
class Tree:
    """How a folder was read."""

    layout: TreeLayout
    classes: list[str]
    splits: dict[str | None, list[TreeSample]] = field(default_factory=dict)
    """The only key is `None` if there are no splits."""
    skipped: int = 0
    """Files that are in no sample, apart from hidden ones."""
    notes: list[str] = field(default_factory=list)
    """What the report should mention."""
    losses: list[str] = field(default_factory=list)
    """What the caller's layout has left out."""
    unused: set[Steps] = field(default_factory=set)
    """The files that are neither a sample's own nor named after one."""
    tables: list[Steps] = field(default_factory=list)
    """Those of them that describe the samples."""

    def note_unused(self) -> None:
        self.skipped += len(self.unused)
        if self.unused:
            # The shallowest come first, since a table of the whole tree is the greatest loss.
            by_depth = sorted(self.unused, key=lambda path: (len(path), path))
            has_table = any(_extension(path) in ("csv", "tsv", "jsonl", "parquet") for path in self.unused)
            self.notes.append(
                "Files that are no image, sound or video, nor named after one, were left out: "
                f"{_some(by_depth)}."
                + (" To add a table's columns, pass table= and file_column=." if has_table else "")
            )


def read_tree(folder: Place, layout: TreeLayout | None, finds_tables: bool, skips: bool) -> Tree:
    """With no `layout`, one is chosen; a tree that another would fit too is refused.

    So is an image that the layout has no place for, unless it `skips` those.
    Below, an "image" is any file that makes a sample, so also a sound or a video.
    """
    if layout is not None:
        check_choice("layout", layout, TREE_LAYOUTS)
    root = folder.url
    entries = list(walk(folder.files().children, root))
    folders = [path for path, is_folder in entries if is_folder]
    files = [path for path, is_folder in entries if not is_folder]
    images = _main_files(files)
    others = sorted(set(files) - set(images))
    if not images:
        refuse_dataset(folder.files().children, root)
        raise ShardError(
            f"{redact(root)} holds no images, sounds or videos, such as 1.jpg, cat/1.wav or train/cat/1.mp4. "
            "Check the path."
        )

    wrapper: Steps = ()
    is_chosen = layout is None
    is_certain = True
    if layout is None:
        wrapper = _wrapper_of(images)
        layout, is_certain = _choose_layout([path[len(wrapper) :] for path in images])
    places = _places(images, layout, len(wrapper))
    if not places:
        raise ShardError(
            f"{redact(root)} has no image where layout={layout!r} looks, as in {_EXAMPLES[layout]}. "
            "Choose another layout, or leave it out."
        )
    tree = Tree(layout, _classes(folders, places))
    unplaced = [path for path in images if path not in places]
    if is_chosen:
        doubt = _doubt(tree, places, unplaced, is_certain)
        if doubt:
            raise _ambiguous(root, wrapper, layout, doubt, must_skip=bool(unplaced) and not skips)
    if unplaced:
        misfits = f"{redact(root)} has images that do not lie as in {_EXAMPLES[layout]}: {_some(unplaced)}."
        if not skips:
            raise ShardError(
                f"{misfits} Move them; pass layout='flat', which takes every image, with no label; or "
                "leave them out with on_error='skip'."
            )
        tree.losses.append(f"{misfits} They were left out.")
    tree.unused = set(others) - _add_samples(tree, root, places, others)
    if finds_tables:
        tree.tables = sorted(path for path in tree.unused if path[-1].lower() in METADATA)
    tree.skipped = len(unplaced)
    _note_gaps(tree, places)
    return tree


def _extension(path: Steps) -> str:
    stem, _, extension = path[-1].rpartition(".")
    return extension.lower() if stem else ""


def medium_of(path: Steps) -> str | None:
    extension = _extension(path)
    if extension in _IMAGES:
        return "image"
    # Pillow also reads formats whose extensions more often mean something else.
    medium = medium_of_name(extension)
    return None if medium == "image" else medium


def _main_files(files: list[Steps]) -> list[Steps]:
    """Those that each make a sample. A sound that is named after a video or an image is a field of that."""
    main: set[Steps] = set()
    media = list(map(medium_of, files))
    for medium in ("image", "video", "audio"):
        own = [path for path, its in zip(files, media, strict=True) if its == medium]
        owners = {name for path in main for name in _names_of(path)} if own else set()
        companions = _companions(main, own, set()) if owners else {}
        main |= set(own) - {path for owner in owners & companions.keys() for _, path in companions[owner]}
    return [path for path in files if path in main]


# Choosing a layout

_EXAMPLES: dict[TreeLayout, str] = {
    "classes": "CLASS/1.jpg",
    "splits/classes": "SPLIT/CLASS/1.jpg",
    "classes/splits": "CLASS/SPLIT/1.jpg",
    "splits": "SPLIT/1.jpg",
    "flat": "1.jpg",
}


def _is_container(name: str) -> bool:
    """`images` is. `set1` and `data_2` may be classes."""
    return name.lower() in CONTAINER_WORDS


def _is_unlikely_class(name: str) -> bool:
    """`images`, `masks`, `trainA` and `00000` may be classes, but are more often something else."""
    if _is_container(name) or name.lower() in _ANNOTATION_WORDS or _SHARD_NUMBER.fullmatch(name):
        return True
    return is_split(name.removesuffix("A").removesuffix("B"))


def _wrapper_of(images: list[Steps]) -> Steps:
    """The folders that hold all the images and are neither a split nor a class, as unpacking leaves them."""
    depth = 0
    while all(len(path) > depth + 1 for path in images):
        names = {path[depth] for path in images}
        name = names.pop()
        if names or is_split(name):
            break
        holds_images_itself = any(len(path) == depth + 2 for path in images)
        if holds_images_itself and not _is_container(name):
            break
        depth += 1
    return images[0][:depth]


def _choose_layout(images: list[Steps]) -> tuple[TreeLayout, bool]:
    """The likeliest layout, and whether it is the only sensible one."""
    tops = {path[0] for path in images if len(path) > 1}
    loose = sum(len(path) == 1 for path in images)
    if not tops:
        return "flat", True
    split_tops = set(filter(is_split, tops))
    if len(tops) == 1 and not split_tops and 2 * loose > len(images):
        return "flat", False

    pairs = {path[:2] for path in images if len(path) > 2}
    if split_tops:
        places = _places(images, "splits/classes", 0)
        has_classes = any(place.class_folder and place.split in split_tops for place in places.values())
        only_splits = split_tops == tops
        if has_classes:
            return "splits/classes", only_splits
        if only_splits or len(split_tops) > 1:
            return "splits", only_splits
        return "classes", False

    seconds = Counter(second for _, second in pairs)
    if any(len(path) == 2 for path in images):
        return "classes", len(tops) > 1 and not any(map(is_split, seconds))
    if all(map(is_split, seconds)):
        return "classes/splits", False
    is_shared = max(seconds.values()) > 1
    if len(seconds) > 1 and is_shared and not any(map(_is_container, seconds)):
        return "splits/classes", False
    return "classes", len(tops) > 1 and all(map(_is_container, seconds))


def _doubt(tree: Tree, places: dict[Steps, _Place], unplaced: list[Steps], is_certain: bool) -> str | None:
    """Why the layout that was chosen may not be the one that is meant."""
    if unplaced:
        return f"that leaves out {_some(unplaced)}"
    unlikely: list[Steps] = [(name,) for name in tree.classes if _is_unlikely_class(name)]
    if unlikely:
        return f"that makes a class of {_some(unlikely)}"
    # `test/unknown`, or `val/Cat` beside `train/cat`, takes a label and may shift the others.
    labelled = {(place.split, place.class_folder[-1]) for place in places.values() if place.class_folder}
    trained = {name for split, name in labelled if split and "train" in split.lower()}
    untrained: list[Steps] = [(split, name) for split, name in labelled if split and name not in trained]
    if trained and untrained:
        return f"that makes a class of {_some(sorted(untrained))}, which no training image has"
    return None if is_certain else "another layout fits too"


def _ambiguous(root: str, wrapper: Steps, layout: TreeLayout, doubt: str, must_skip: bool) -> UsageError:
    example = "/".join([*wrapper, _EXAMPLES[layout]])
    others = ", ".join(repr(other) for other in TREE_LAYOUTS if other != layout)
    start = f"import {redact(paths.join(root, *wrapper))} itself and " if wrapper else ""
    end = " and on_error='skip'" if must_skip else ""
    return UsageError(
        f"{redact(root)} can be read in more than one way. It looks like {example}, but {doubt}. If that is "
        f"meant, {start}pass layout={layout!r}{end}. The other layouts are {others}."
    )


# Making samples


class _Place(NamedTuple):
    """Where a layout puts one image."""

    split: str | None
    class_folder: Steps
    """Empty if it has no class."""
    name: Steps
    """The part of its path that makes its id."""


def _places(images: list[Steps], layout: TreeLayout, top: int) -> dict[Steps, _Place]:
    """The place of each image that has one. The layout starts `top` folders down."""
    starts = _class_depths(images, top) if layout == "splits/classes" else {}
    places = {}
    for path in images:
        below = path[top:]
        if layout == "flat":
            places[path] = _Place(None, (), below)
        elif len(below) == 1:
            continue
        elif layout == "classes":
            places[path] = _Place(None, path[: top + 1], below)
        elif layout == "splits":
            places[path] = _Place(below[0], (), below[1:])
        elif layout == "splits/classes":
            end = starts[below[0]] + 1
            class_folder = path[:end] if len(path) > end else ()
            places[path] = _Place(below[0], class_folder, below[1:])
        elif len(below) > 2:
            places[path] = _Place(below[1], path[: top + 1], (below[0], *below[2:]))
    return places


def _class_depths(images: list[Steps], top: int) -> dict[str, int]:
    """How far down each split's class folders are: further in `val/images/` and `train/train/`."""
    inner: defaultdict[str, set[str]] = defaultdict(set)
    for path in images:
        if len(path) > top + 2:
            inner[path[top]].add(path[top + 1])
        elif len(path) == top + 2:
            inner[path[top]].add("")
    depths = {}
    for split, names in inner.items():
        name = names.pop()
        is_wrapped = not names and (name == split or _is_container(name))
        depths[split] = top + 2 if is_wrapped else top + 1
    return depths


def _classes(folders: list[Steps], places: dict[Steps, _Place]) -> list[str]:
    """A folder with no image counts too, so that labels do not shift when a class is emptied."""
    parents = {place.class_folder[:-1] for place in places.values() if place.class_folder}
    return sorted({path[-1] for path in folders if path[:-1] in parents})


def _names_of(image: Steps) -> tuple[Steps, Steps]:
    """What another file may be named after: both a.txt and a.jpg.txt belong to a.jpg."""
    stem, _, _ = image[-1].rpartition(".")
    return (*image[:-1], stem), image


def _companions(
    places: Iterable[Steps], others: list[Steps], forbidden: set[str]
) -> dict[Steps, list[tuple[str, Steps]]]:
    """For each name of an image, the files that are named after it, each with its field."""
    if not others:
        return {}
    owners = {name for image in places for name in _names_of(image)}
    companions = defaultdict(list)
    for path in others:
        stem, _, name = path[-1].rpartition(".")
        # a.en.txt is a field of a.jpg, but a.2.txt is the caption of an image that is missing.
        while (*path[:-1], stem) not in owners and re.search(r"\.[^\W\d]+$", stem):
            stem, _, word = stem.rpartition(".")
            name = f"{word}.{name}"
        is_of_another_image = name.partition(".")[0].lower() in _IMAGES
        if name and name.lower() not in forbidden and not is_of_another_image:
            companions[*path[:-1], stem].append((name.lower(), path))
    return companions


def _add_samples(tree: Tree, root: str, places: dict[Steps, _Place], others: list[Steps]) -> set[Steps]:
    """Returns those of the other files that became fields."""
    labels = {name: number for number, name in enumerate(tree.classes)}
    forbidden = set(RESERVED_FIELDS)
    if labels:
        forbidden.add(LABEL)
    companions = _companions(places, others, forbidden)
    used = set()
    taken = set()
    for path, place in places.items():
        key, _, extension = "/".join(place.name).rpartition(".")
        while (place.split, key) in taken:
            key += f"_{extension}"
        taken.add((place.split, key))
        image_field = "jpg" if extension.lower() in _JPEG else extension.lower()
        urls = {image_field: paths.join(root, *path)}
        for owner in _names_of(path):
            for name, companion in companions.get(owner, ()):
                if name not in urls:
                    urls[name] = paths.join(root, *companion)
                    used.add(companion)
        label = labels[place.class_folder[-1]] if place.class_folder else None
        tree.splits.setdefault(place.split, []).append(TreeSample(key, urls, label))
    return used


def _note_gaps(tree: Tree, places: dict[Steps, _Place]) -> None:
    if not tree.classes:
        return
    unlabelled = {place.split for place in places.values() if place.split and not place.class_folder}
    if unlabelled:
        tree.notes.append(
            f"The split {min(unlabelled)!r} has images that are in no class folder. They have no {LABEL!r}."
        )
    filled = {place.class_folder[-1] for place in places.values() if place.class_folder}
    empty: list[Steps] = [(name,) for name in tree.classes if name not in filled]
    if empty:
        tree.notes.append(f"Folders with no image were counted as classes: {_some(empty)}.")


def _some(found: list[Steps]) -> str:
    named = ", ".join(repr("/".join(path)) for path in found[:_NAMED_IN_A_NOTE])
    more = len(found) - _NAMED_IN_A_NOTE
    return f"{named} and {more:,} more" if more > 0 else named
