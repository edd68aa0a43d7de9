"""What the receipts of an import add up to: a refusal, warnings and the report."""

from __future__ import annotations

import warnings
from collections import Counter
from functools import partial

from chunkstore.commit.duplicates import total
from chunkstore.errors import (
    SchemaError,
    ShardError,
)
from chunkstore.format.names import decode_text
from chunkstore.tar.samples import parts_of_ids
from chunkstore.transfer.importing.job import Job
from chunkstore.transfer.importing.report import ImportReport
from chunkstore.transfer.importing.shard import Rules
from chunkstore.transfer.sources import (
    Found,
    missing,
)


def _problems(job: Job) -> list[str]:
    return [
        f"{shard.label} {decode_text(outcome.problem)}; "
        + (f"its first {outcome.samples:,} samples were kept." if outcome.samples else "it was left out.")
        for shard, outcome in zip(job.shards, job.outcomes, strict=True)
        if outcome.problem
    ]


def _field_names(jobs: list[Job]) -> list[str]:
    return list(
        dict.fromkeys(field.name for job in jobs for receipt in job.ordered for field in receipt.draft.fields)
    )


def check_samples(jobs: list[Job], rules: Rules) -> None:
    outcomes = [outcome for job in jobs for outcome in job.outcomes]
    if not any(outcome.samples for outcome in outcomes) and not any(job.earlier for job in jobs):
        if problems := [problem for job in jobs for problem in _problems(job)]:
            raise ShardError(f"No sample could be imported. {problems[0]}")
        skipped = sum(outcome.skipped for outcome in outcomes)
        cause = (
            f"none of the {skipped:,} members is a file named like ID.FIELD"
            if skipped
            else "there are no members"
        )
        first = next(job.shards[0].label for job in jobs if job.shards)
        raise ShardError(
            f"There are no samples in {first}{' or the other shards' * (len(outcomes) > 1)}: {cause}. "
            "Check the sources."
        )
    if rules.fields and any(outcome.samples for outcome in outcomes) and not _field_names(jobs):
        raise SchemaError(
            f"No sample has any of the fields {list(rules.fields)}. Check their names, or leave out fields=."
        )


def summarise(jobs: list[Job], found: Found, rules: Rules) -> ImportReport:
    warn = partial(warnings.warn, stacklevel=3)
    unchanged = not any(job.shards for job in jobs)
    outcomes = [outcome for job in jobs for outcome in job.outcomes]
    counts: Counter[str] = Counter()
    splits = {}
    for job in jobs:
        new = [outcome.samples for outcome in job.outcomes]
        counts.update(
            {shard.url: source.rows for shard, source in job.earlier}
            | dict(zip((s.url for s in job.shards), new, strict=True))
        )
        splits[job.split] = sum(source.rows for _, source in job.earlier) if unchanged else sum(new)
    errors = [
        missing(shard).split(". Check")[0] + "; it was left out." for shard in found.shards if not shard.stat
    ]
    errors += [problem for job in jobs for problem in _problems(job)]
    repeats = total(job.repeats for job in jobs)
    if errors:
        warn(errors[0] + (f" The report's errors list {len(errors) - 1:,} more." if len(errors) > 1 else ""))
    if repeats.count:
        warn(
            f"{repeats.count:,} samples have the id of an earlier one, such as {repeats.example!r}. "
            "All are kept, and "
            "can be read by position. on_duplicate='prefix' puts each shard's name before its ids."
        )
    if strange := sum(outcome.strange for outcome in outcomes):
        warn(
            f"{strange:,} members were skipped: they are devices, "
            "or links to something that is not in their shard."
        )
    names = _field_names(jobs)
    if rules.key_split == "first" and (suspects := parts_of_ids(names)):
        warn(
            f"The field {suspects[0]!r} looks like the end of an id with a dot in it. If so, "
            "pass key_split='last'."
        )
    if not unchanged and (absent := [name for name in rules.fields or () if name not in names]):
        warn(f"fields= names {absent[0]!r}, but no sample has it.")
    for note in found.notes:
        warn(note)
    for name, expected, shards in found.expected:
        if (actual := sum(counts[shard.url] for shard in shards)) != expected:
            warn(f"{name} promises {expected:,} samples, but the shards beside it gave {actual:,}.")
    return ImportReport(
        samples=sum(splits.values()),
        shards=sum(len(job.earlier) for job in jobs)
        if unchanged
        else sum(bool(o.samples or not o.problem) for o in outcomes),
        skipped=sum(outcome.skipped for outcome in outcomes),
        duplicates=repeats.count,
        errors=errors,
        nbytes=sum(outcome.nbytes for outcome in outcomes),
        unchanged=unchanged,
        resumed=sum(job.resumed for job in jobs),
        splits={name: count for name, count in splits.items() if name is not None},
    )
