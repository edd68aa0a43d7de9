"""What a saved loader state pins, and the check that it fits the loader that is given it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from chunkstore.api.dataset import identity_of
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.order import Shuffle
from chunkstore.loading.sources import Sources

STATE_FORMAT = 1

_OF_THE_PLACE = ("epoch", "position", "inexact")
_SOURCE_DEFAULTS = {"subsample": 1.0, "resampled": False, "shuffle": False, "epoch_shuffle": False}


def pinned(mix: Sources, shuffle: Shuffle, seed: int, block_rows: int) -> dict[str, Any]:
    """All that decides the order of the epochs. The shape of the cluster and the batch size do not."""
    sources = []
    for source, count in zip(mix.sources, mix.counts, strict=True):
        pins = identity_of(source.dataset)
        if source.shards:
            pins = {"shards": source.shards, "fields": pins["fields"]}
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
    saved, own = _flat(state, names), _flat(pins, names)
    keys = [key for key in {**saved, **own} if key not in _OF_THE_PLACE and saved.get(key) != own.get(key)]
    if keys:
        differences = (f"{key} is {saved.get(key)!r} in the state but {own.get(key)!r} here" for key in keys)
        versions = [saved[key] for key in keys if key.startswith("version") and key in saved]
        hint = f" If the dataset has changed since, open it with version={versions[0]}." if versions else ""
        raise UsageError(
            f"The state is from another order of samples: {'; '.join(differences)}. Build the loader as it "
            f"was when the state was saved, or give up the position and call set_epoch().{hint}"
        )
    epoch = whole_number("The state's epoch", state.get("epoch"))
    position = whole_number("The state's position", state.get("position"))
    if position > pins["epoch_size"]:
        raise UsageError(f"The state's position, {position:,}, is past the end of the epoch.")
    return epoch, position


def _flat(pins: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    """Each thing that must agree, by its name in a message."""
    flat = {**pins, "sources": len(pins["sources"])}
    for name, source in zip(names, pins["sources"], strict=False):
        of = f" of source {name!r}" if len(names) > 1 else ""
        flat |= {key + of: value for key, value in source.items()}
    return flat
