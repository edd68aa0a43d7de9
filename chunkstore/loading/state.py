"""What a saved loader state pins, and the check that it fits the loader that is given it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from chunkstore.api.dataset import identity_of
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.order import Shuffle
from chunkstore.loading.sources import Sources

STATE_FORMAT = 1

_OF_GROUPING = ("cost", "max_cost", "bucket_by")
_SOURCE_DEFAULTS = {"subsample": 1.0, "resampled": False, "shuffle": False, "epoch_shuffle": False}


def pinned(mix: Sources, shuffle: Shuffle, seed: int, block_rows: int) -> dict[str, Any]:
    """All that decides the order of the epochs. The shape of the cluster and the batch size do not."""
    sources = []
    for source, count in zip(mix.sources, mix.counts, strict=True):
        pins = dict(source.identity or identity_of(source.dataset))
        for option, default in _SOURCE_DEFAULTS.items():
            value = getattr(source.sampling, option)
            if value != default:
                pins[option] = value
        if len(mix.sources) > 1:
            pins["count"] = count
        sources.append(pins)
    state = {"format": STATE_FORMAT, "seed": seed, "shuffle": shuffle, "epoch_size": len(mix)}
    if shuffle == "blocks":
        state["block_rows"] = block_rows
    if len(sources) > 1:
        state["weighted"] = mix.weighted
    return {**state, "sources": sources}


def read_place(state: object, pins: Mapping[str, Any], names: list[str]) -> tuple[int, int]:
    """The epoch and the position in a state, which must agree with `pins`."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise UsageError("This is not a loader's state. Pass what state_dict() returned.")
    if state["format"] != STATE_FORMAT:
        raise UsageError(
            f"The state has format {state['format']!r}, but this release reads format {STATE_FORMAT}. "
            "Resume with the release that saved it."
        )
    sources = state.get("sources")
    if not isinstance(sources, list | tuple) or not all(isinstance(source, Mapping) for source in sources):
        raise UsageError("The state's 'sources' are missing or damaged. Pass what state_dict() returned.")
    compared = _compared(state, pins, names)
    differences = [f"{what} is {a!r} in the state but {b!r} here" for what, a, b in compared if a != b]
    if differences:
        raise UsageError(
            f"The state is from another order of samples: {'; '.join(differences)}. Build the loader as it "
            "was when the state was saved, or give up the position and call set_epoch()."
            + _version_hint(sources, pins["sources"])
        )
    epoch = whole_number("The state's epoch", state.get("epoch"))
    position = whole_number("The state's position", state.get("position"))
    if position > pins["epoch_size"]:
        raise UsageError(f"The state's position, {position:,}, is past the end of the epoch.")
    return epoch, position


def _compared(state: Mapping[str, Any], pins: Mapping[str, Any], names: list[str]) -> Iterator[Any]:
    """Each thing that must agree: its name, its value in the state, and its value here."""
    yield "the number of sources", len(state["sources"]), len(names)
    if len(state["sources"]) == len(names):
        for name, saved, own in zip(names, state["sources"], pins["sources"], strict=True):
            of = f" of source {name!r}" if len(names) > 1 else ""
            for key in {**saved, **own}:
                default = _SOURCE_DEFAULTS.get(key)
                yield key + of, saved.get(key, default), own.get(key, default)
    for key in dict.fromkeys([*pins, *_OF_GROUPING]):
        if key != "sources":
            yield key, state.get(key), pins.get(key)


def _version_hint(saved_sources: Sequence[Mapping[str, Any]], sources: Sequence[Mapping[str, Any]]) -> str:
    for saved, own in zip(saved_sources, sources, strict=False):
        if saved.get("dataset") == own.get("dataset") and saved.get("version") != own.get("version"):
            return f" The dataset has changed since; open it with version={saved.get('version')}."
    return ""
