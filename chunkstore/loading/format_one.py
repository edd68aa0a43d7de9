"""States of format 1, which name a version and a view instead of the samples."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from chunkstore.api.dataset import Dataset
from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.loading.order import run_rows
from chunkstore.loading.run import Phase, TrainingRun
from chunkstore.loading.state import Saved, damaged, place_in
from chunkstore.loading.stocks import Holding, LiveStock
from chunkstore.loading.streams import SourceRecord
from chunkstore.read.matching import carry_over
from chunkstore.read.selection import Selection

_OF_BATCHES = ("batch_size", "cost", "bucket_by", "drop_last", "max_cost")
_OF_VIEWS = ("version", "commit", "view", "fields", "count")


def read_format_one(state: Mapping[str, Any], run: TrainingRun) -> Saved:
    """The state as one of today's, for the sources of a run."""
    epoch, position = place_in(state)
    sources = state.get("sources")
    if sources is None and "run" in state:
        raise UsageError(
            "The state is from an earlier release, and torch.distributed.checkpoint has read only part of "
            "it. Convert the checkpoint with dcp_to_torch_save, and give its state to load_state_dict."
        )
    if (
        not sources
        or not isinstance(sources, list | tuple)
        or not all(isinstance(s, Mapping) for s in sources)
    ):
        raise damaged("sources")
    length = whole_number("The state's epoch_size", state.get("epoch_size"))
    records = [_record(number, source, length, run) for number, source in enumerate(sources)]
    settings = {key: state[key] for key in _OF_BATCHES if key in state}
    is_grouped = bool(settings)
    shuffle = state.get("shuffle")
    block_rows = state.get("block_rows", run_rows(length) if shuffle and is_grouped else 1)
    is_one_pass = len(records) == 1 and records[0].holding is not None and records[0].holding.rows == length
    has_options = any(len(record.pins) > 1 for record in records)
    is_as_today = not is_grouped and not has_options and (is_one_pass or not shuffle)
    takes_turns = not (state.get("weighted") or shuffle)
    phase = Phase(0, 0, 0, tuple(records), takes_turns, block_rows, settings, None if is_as_today else epoch)
    fields = [source.get("fields", "") for source in sources]
    names = [str(settings[key]) for key in ("cost", "bucket_by") if key in settings]
    is_edited = any(
        _is_edited(stock, record.holding.version, name)
        for stock, record in zip(run.stocks, records, strict=False)
        for name in names
        if record.holding
    )
    return Saved(epoch, position, (phase,), None, fields, stamp=-1 if is_edited else None)


def _is_edited(live: LiveStock, version: int, name: str) -> bool:
    """Whether the field of this name, or of this JSON key, has changed since a version."""
    schema = live.view.snapshot.manifest.schema
    return any(f"{name}.".startswith(f"{field.name}.") and field.updated > version for field in schema)


def _record(number: int, source: Mapping[str, Any], length: int, run: TrainingRun) -> SourceRecord:
    pins = {key: value for key, value in source.items() if key not in _OF_VIEWS}
    count = whole_number("A source's count", source.get("count", length))
    pairs = list(zip(run.phase.sources, run.stocks, strict=True))
    holding = Holding(0, 0, 0)
    for record, stock in pairs[number : number + 1] + pairs:
        if record.origin == (pins.get("dataset") or pins.get("shards")) and stock.packed is None:
            holding = stock.holding if "shards" in pins else _holding(source, stock)
            break
    return SourceRecord(number, None, pins, holding, count, count, False)


def _holding(source: Mapping[str, Any], live: LiveStock) -> Holding:
    version, view = source.get("version"), source.get("view")
    if (source.get("commit"), view) == (live.identity["commit"], live.identity["view"]):
        return live.holding
    snapshot = live.snapshot_at(whole_number("A source's version", version, 1))
    if snapshot is None or snapshot.manifest.commit.hex() != source.get("commit"):
        raise UsageError(
            f"The state is from an earlier release, and knows its samples only as those of version "
            f"{version}, which is gone. Give up the position, and call set_epoch()."
        )
    then = Selection.whole(snapshot)
    if bounds := re.fullmatch(r"(-?\d+):(-?\d+):(-?\d+)", str(view)):
        then = then.but(rows=range(*map(int, bounds.groups())))
    elif view != "all samples":
        then = carry_over(live.view.named({}), snapshot)
        then = then.but(rows=then.positions())
    stock = LiveStock(Dataset(then), live.expects_changes)
    if stock.identity["view"] != view:
        raise UsageError(
            f"The state is from an earlier release, and of other samples: view is {view!r} in the state but "
            f"{live.identity['view']!r} here. allow_changes would not do. Finish the epoch with that view of "
            f"version={version}, or give up the position and call set_epoch()."
        )
    return stock.holding
