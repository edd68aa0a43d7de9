"""Resuming a run: what differs between a state and a loader, and the phase that follows if something does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from chunkstore.api.dataset import title_of
from chunkstore.errors import UsageError
from chunkstore.loading.passes import Lot, PassRecord
from chunkstore.loading.run import Phase, TrainingRun, has_places
from chunkstore.loading.sources import apportion
from chunkstore.loading.state import Saved
from chunkstore.loading.stocks import LiveStock
from chunkstore.loading.streams import SourceRecord, Standing, Stream
from chunkstore.permutation import derive_key


def resume(run: TrainingRun, saved: Saved, state: Mapping[str, Any]) -> tuple[TrainingRun, bool]:
    """The run that goes on from a state, and whether anything has changed. `run` has no history."""
    old = saved.phases[-1]
    if saved.epoch < old.epoch or not old.start(saved.epoch) <= saved.position <= old.stop(saved.epoch):
        raise UsageError(f"The state's position, {saved.position:,}, is outside its epoch.")
    own = {"seed": run.seed, "shuffle": run.shuffle}
    fixed = list(_differing({key: state.get(key) for key in own}, own))
    differences = fixed + list(_differences(run, saved))
    if not differences:
        pairs = zip(old.sources, run.phase.sources, strict=True)
        sources = tuple(replace(source, name=now.name, holding=None) for source, now in pairs)
        # The pass that the last change came into may be known no longer. If it is over, a new phase goes on.
        with suppress(UsageError):
            return run.after([*saved.phases[:-1], replace(old, sources=sources)], saved.resting), False
    try:
        if fixed:
            raise UsageError("a run keeps its seed and its shuffle")
        changed = _changed(run, saved)
    except UsageError as cause:
        differences = differences or ["the data changed earlier in this pass"]
        remedy = f"allow_changes would not do, since {cause}. Build"
    else:
        if run.allow_changes or not differences:
            return changed, True
        remedy = "To go on with what is not yet given, pass allow_changes=True. Or build"
    raise UsageError(
        f"The state is from another order of samples: {'; '.join(differences)}. {remedy} the loader as it "
        f"was then, or give up the position and call set_epoch().{_version_hint(run, old)}"
    )


def _differing(saved: Mapping[str, Any], own: Mapping[str, Any], of: str = "") -> Iterator[str]:
    for key in {**saved, **own}:
        if saved.get(key) != own.get(key):
            yield f"{key}{of} is {saved.get(key)!r} in the state but {own.get(key)!r} here"


def _differences(run: TrainingRun, saved: Saved) -> Iterator[str]:
    old, new = saved.phases[-1], run.phase

    def facts(phase: Phase) -> dict[str, Any]:
        size = sum(source.count for source in phase.sources)
        is_mix = len(phase.sources) > 1
        turns = {"taking turns": phase.takes_turns} if is_mix and len(old.sources) == len(new.sources) else {}
        return {"the number of sources": len(phase.sources), "epoch_size": size, **turns, **phase.settings}

    yield from _differing(facts(old), facts(new))
    if len(old.sources) != len(new.sources):
        return
    for then, now, stock, fields in zip(old.sources, new.sources, run.stocks, saved.fields, strict=True):
        assert then.holding is not None
        of = f" of source {run.mix.names[now.number]!r}" if len(new.sources) > 1 else ""
        yield from _differing(then.pins, now.pins, of)
        if of:
            yield from _differing({"count": then.count}, {"count": now.count}, of)
        if then.pins != now.pins:
            continue
        if not stock.is_as(then.holding):
            yield from _differing({"version": then.holding.version}, {"version": stock.version}, of)
            samples = f"{then.holding.samples:,} samples in the state but {len(stock.view):,} here"
            yield f"view{of} is {samples}, and they, their order or their lengths are not the same"
        elif then.holding.version == stock.version:
            # Of another version, the fields may differ though the program is the same.
            yield from _differing({"fields": fields}, {"fields": stock.identity["fields"]}, of)


def _version_hint(run: TrainingRun, old: Phase) -> str:
    for then, now, stock in zip(old.sources, run.phase.sources, run.stocks, strict=False):
        version = then.holding.version if then.holding else stock.version
        if then.origin == now.origin and version != stock.version and stock.snapshot_at(version) is not None:
            return f" For {title_of(stock.dataset)} as it was, open it with version={version}."
    return ""


def _changed(run: TrainingRun, saved: Saved) -> TrainingRun:
    """The run with a new phase, which begins at the state's place."""
    old, new = saved.phases[-1], run.phase
    matched = _match([*old.sources, *saved.resting], new.sources)
    if new.is_weighted and saved.position not in (0, old.stop(saved.epoch)):
        raise UsageError("samples with weights can change only between epochs")
    stocks = {then.number: stock for then, stock in zip(matched, run.stocks, strict=True) if then}
    places = _places(run, saved, stocks)
    known = {then.number: replace(then, place=place) for then, place in zip(old.sources, places, strict=True)}
    known |= {then.number: then for then in saved.resting}
    next_number = (
        max(source.number for phase in saved.phases for source in (*phase.sources, *saved.resting)) + 1
    )
    sources = []
    for then, now, stream in zip(matched, new.sources, run.streams_of(new, run.stocks), strict=True):
        assert stream is not None
        if then is None:
            sources.append(replace(now, number=next_number + now.number))
            continue
        then = known.pop(then.number)
        is_over = saved.position == 0 or (run.mix.takes_all and not then.place.is_current)
        place = Standing(then.place.next_pass)
        if then.place.carried and not (then.place.is_spent and is_over) and not new.is_weighted:
            place = replace(then.place, carried=_carried(then, stocks[then.number], stream))
        sources.append(replace(now, number=then.number, place=place))
    phase = replace(new, epoch=saved.epoch, position=saved.position, batches=saved.batches)
    firsts = _rest_of_epoch(run, replace(phase, sources=tuple(sources)))
    phase = replace(phase, sources=tuple(replace(s, first=n) for s, n in zip(sources, firsts, strict=True)))
    earlier = [own for own in saved.phases if (own.epoch, own.position) < (phase.epoch, phase.position)]
    resting = [
        replace(then, place=replace(then.place, is_current=False)) for then in known.values() if then.name
    ]
    changed = run.after([*earlier, phase], resting)
    if new.regroups and changed.mix is not run.mix:
        raise UsageError("the packed rows from before the change have no cost or bucket")
    return changed


def _match(olds: list[SourceRecord], news: Sequence[SourceRecord]) -> list[SourceRecord | None]:
    """What each source was: that of its name, or else one of the same dataset, if either has no name."""
    named = {then.name: then for then in olds if then.name is not None}
    matched = [named.get(now.name) if now.name is not None else None for now in news]
    left = [then for then in olds if then not in matched]
    for number, now in enumerate(news):
        alike = [then for then in left if then.origin == now.origin and None in (then.name, now.name)]
        if matched[number] is None and alike:
            counts = (sum(source.origin == now.origin for source in sources) for sources in (olds, news))
            if len(set(counts)) > 1:
                raise UsageError("nothing tells which view of one dataset is which source. Name the sources")
            matched[number] = alike[0]
            left.remove(alike[0])
    if not any(matched) and None in (olds[0].name, news[0].name):
        raise UsageError("it is of another dataset, or of one that has been overwritten or reverted since")
    for then, now in zip(matched, news, strict=True):
        if then and then.pins != now.pins:
            what = "; ".join(_differing(then.pins, now.pins))
            raise UsageError(f"{what}. In a mix, such a source can begin anew under another name")
    return matched


def _places(run: TrainingRun, saved: Saved, stocks: Mapping[int, LiveStock]) -> list[Standing]:
    old = saved.phases[-1]
    if saved.places is not None:
        return saved.places
    if not has_places(old, saved.epoch, saved.position):
        what = "samples with weights" if old.is_weighted else "such a state of an earlier release"
        raise UsageError(f"{what} can change only between epochs")
    if old.regroups and saved.position not in (old.start(saved.epoch), old.stop(saved.epoch)):
        raise UsageError("more samples wait in buckets than a state can list")
    streams = run.streams_of(old, [stocks.get(source.number) for source in old.sources])
    return run.stream_order(old, saved.epoch, streams).places(saved.position, np.empty(0, np.int64))


def _carried(then: SourceRecord, live: LiveStock, stream: Stream) -> PassRecord:
    """A source's pass, with the samples that are new to it."""
    carried, holding = then.place.carried, then.holding
    assert carried is not None and holding is not None
    if carried.first.holding is None:
        carried = replace(carried, first=replace(carried.first, holding=holding))
    if live.is_as(holding):
        return carried
    stocks = [live.restore(part.holding) for part in carried.parts if part.holding]
    if live.packed is not None:
        carried = _with_lost_lengths(carried, live)
    if any(stock.members.has_repeats for stock in (live, *stocks)):
        raise UsageError(f"the view of {title_of(live.dataset)} has a sample more than once")
    added = live.members
    for stock in stocks:
        added = added.without(stock.members)
    if carried.forgets and not holding.is_whole:
        # A sample that the pass went by while the view lacked it would be taken for given.
        regained = live.members.without(added).without(live.restore(holding).members)
        if len(regained):
            (key,) = live.keys(live.members.find(regained.starts[:1]))
            raise UsageError(
                f"the view of {title_of(live.dataset)} has gained samples that the dataset had before, such "
                f"as {key!r}, and is too scattered for a state to tell them from those that were given"
            )
    if not len(added):
        return carried
    stock = live.part(added)
    is_beyond = added.is_increasing and added.bounds[0] >= max(own.members.bounds[1] for own in stocks)
    if stock.holding.listed is None and is_beyond and stream.record.is_wide:
        stock = stock.widened()
    part = stream.added(stock, derive_key(carried.first.key, "added", len(carried.turns)))
    return replace(carried, turns=(*carried.turns[:-1], replace(carried.turns[-1], added=part)))


def _with_lost_lengths(carried: PassRecord, live: LiveStock) -> PassRecord:
    """The pass with what old versions have told of it, so that `gc` may now expire them."""

    def told(lot: Lot) -> Lot:
        return replace(lot, holding=live.restore(lot.holding).holding) if lot.holding else lot

    turns = tuple(replace(turn, added=turn.added and told(turn.added)) for turn in carried.turns)
    return replace(carried, first=told(carried.first), turns=turns)


def _rest_of_epoch(run: TrainingRun, phase: Phase) -> list[int]:
    """What each source gives in the phase's first epoch."""
    counts = [source.count for source in phase.sources]
    if phase.is_weighted:
        return [0] * len(counts) if phase.position else counts
    if run.mix.takes_all:
        passes = [stream.carried if stream else None for stream in run.streams_of(phase, run.stocks)]
        return [count if rest is None else len(rest) for count, rest in zip(counts, passes, strict=True)]
    return apportion(max(sum(counts) - phase.position, 0), counts) if any(counts) else counts
