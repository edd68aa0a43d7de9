"""Mix files as they are written for webdataset, and as they are pasted."""

import pytest

import chunkstore as cs
from tests.support import write_shards


@pytest.fixture
def load(tmp_path):
    write_shards(tmp_path / "in")

    def load(text):
        (tmp_path / "mix.yml").write_text(text, "utf-8")
        return cs.load_mix(tmp_path / "mix.yml")

    return load


@pytest.mark.parametrize(
    "text",
    [
        "buckets: [in/]\ndatasets:\n- shards: s-{000..001}.tar",
        "buckets: in\ndatasets:\n- shards: s-{000..001}.tar",
        "buckets: other\ndatasets:\n- buckets: [in]\n  shards: s-{000..001}.tar",
        "datasets:\n- buckets: in/s\n  shards: '-{000..001}.tar'\n  name: a\xa0b  # note:\xa0fine",
    ],
)
def test_buckets_may_be_shared_and_need_no_slash(load, text):
    assert len(load(text)) == 40


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("shards: in\n  choose: 2", "whole shards.*subsample"),
        ("shards: in\n  resample: 2", "whole shards.*resampled: true"),
        ("shards: in\n  split_by_node: false", "split_by_node: false.*world_size=1"),
        ("shards: $DATA/s-000.tar", r"\$DATA is not expanded"),
        ("shards: ${DATA}/s-000.tar", r"\$\{DATA\} is not expanded"),
        ("url: $DATA", r"\$DATA is not expanded"),
        ("shards:\xa0in", "line 2 has a no-break space"),
        ("shards: in\n\xa0 name: a", "line 3 has a no-break space"),
    ],
)
def test_the_cause_is_named(load, entry, words, monkeypatch, tmp_path):
    monkeypatch.setenv("WDS_DATA", str(tmp_path / "in"))
    with pytest.raises(cs.ChunkstoreError, match=words):
        load(f"datasets:\n- {entry}")
