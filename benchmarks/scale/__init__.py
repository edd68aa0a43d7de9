"""Many samples, many segments, and inputs at the extremes of size."""

from __future__ import annotations

from functools import partial

from benchmarks.harness import Case
from benchmarks.scale import extremes, samples, segments, small_segments

CASES: dict[str, Case] = {
    "samples": samples.ten_times_the_samples,
    "segments": segments.large_manifest,
    "small-segments": small_segments.random_reads,
    "tiny-shards": extremes.tiny_shards,
    "huge-shard": partial(extremes.one_shard, members=10 << 10, size=1 << 20),
    "huge-value": partial(extremes.one_shard, members=1, size=3 << 30),
    "descriptors/images": extremes.few_descriptors,
}
