"""A loader's state: a few plain keys, and one text that holds the rest.

It always has the same keys, and none holds a dict, because torch.distributed.checkpoint loads only what the
new loader's own state has.
"""

from __future__ import annotations

import base64
from collections.abc import Mapping
from typing import Any

import msgspec
import zstandard
from msgspec.structs import replace

from chunkstore.checks import whole_number
from chunkstore.errors import UsageError
from chunkstore.format.records import Record
from chunkstore.loading.batchers import Mark, Pace
from chunkstore.loading.run import Phase, TrainingRun
from chunkstore.loading.streams import SourceRecord, Standing

STATE_FORMAT = 2
_MAX_BYTES = 45_000
_MAX_PHASES = 64


class Saved(Record, frozen=True):
    """All that a state holds.

    Attributes:
        phases: The latest ones. All but the last serve only to tell what earlier steps held.
        places: How far each source has got, which a change needs. `None` if the state cannot tell.
        fields: A digest of those that each source reads.
        mark, batches: Where batches by cost or bucket go on, and how many the epoch has had.
        stamp: The batcher's.
        edited_in: The latest epoch that had batches by costs or buckets which have been edited since.
    """

    epoch: int
    position: int
    phases: tuple[Phase, ...]
    places: list[Standing] | None
    fields: list[str]
    resting: tuple[SourceRecord, ...] = ()
    paces: tuple[Pace, ...] = ()
    mark: Mark | None = None
    batches: int = 0
    stamp: int | None = None
    edited_in: int = -1


def write_state(run: TrainingRun, saved: Saved) -> dict[str, Any]:
    saved = replace(saved, phases=saved.phases[-_MAX_PHASES:])
    compressor = zstandard.ZstdCompressor(write_checksum=True)
    # Nothing can be left out of the sources' sketches, and the first has its room already.
    sketches = [len(source.holding.sketch) for source in saved.phases[-1].sources if source.holding]
    limit = _MAX_BYTES + sum(sketches) - max(sketches, default=0)
    while len(data := compressor.compress(msgspec.msgpack.encode(saved))) > limit:
        if len(saved.phases) > 1:
            saved = replace(saved, phases=saved.phases[len(saved.phases) // 2 :])
        elif saved.mark is not None:
            # Very many samples wait in buckets. A resume finds them again by planning the epoch up to here.
            saved = replace(saved, mark=None, places=None)
        else:
            break
    return {
        "format": STATE_FORMAT,
        "epoch": saved.epoch,
        "position": saved.position,
        "seed": run.seed,
        "shuffle": run.shuffle,
        "run": base64.b64encode(data).decode(),
    }


def place_in(state: object) -> tuple[int, int]:
    """The epoch and the position, in any format that this release reads."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise UsageError("This is not a loader's state. Pass what state_dict() returned.")
    if state["format"] not in (1, STATE_FORMAT):
        raise UsageError(
            f"The state has format {state['format']!r}, but this release reads formats up to {STATE_FORMAT}. "
            "Resume with the release that saved it."
        )
    epoch = whole_number("The state's epoch", state.get("epoch"))
    return epoch, whole_number("The state's position", state.get("position"))


def read_state(state: Mapping[str, Any]) -> Saved:
    epoch, position = place_in(state)
    try:
        saved = msgspec.msgpack.decode(zstandard.decompress(base64.b64decode(state["run"])), type=Saved)
    except (KeyError, TypeError, ValueError, zstandard.ZstdError, msgspec.DecodeError):
        raise damaged("run") from None
    if (epoch, position) != (saved.epoch, saved.position):
        return replace(saved, epoch=epoch, position=position, places=None, mark=None)
    return saved


def damaged(key: str) -> UsageError:
    return UsageError(f"The state's {key!r} is missing or damaged. Pass what state_dict() returned.")
