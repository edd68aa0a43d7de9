"""A message names a split, and not the hash that its folder has."""

import pickle
import re

import pytest

import chunkstore as cs
from tests.storage.mocks import SAMPLES
from tests.support import build


def test_errors_name_the_split(tmp_path):
    ds = build(tmp_path, SAMPLES[:1], split="train")
    calls = [
        lambda: ds["none"],
        lambda: pickle.loads(pickle.dumps(ds))["none"],
        lambda: cs.open(tmp_path, split="train", version=9),
        lambda: cs.open(tmp_path, split="train", view="none"),
        lambda: cs.create(tmp_path, split="train"),
        lambda: cs.restore_tars(ds, tmp_path / "out"),
    ]
    for call in calls:
        with pytest.raises(cs.ChunkstoreError, match=re.escape(f"{tmp_path} (split 'train')")):
            call()
    assert list(cs.open(ds.url)) == SAMPLES[:1]


def test_the_cache_knows_a_split_by_its_location(fake_s3):
    ds = build("s3://bucket/data", SAMPLES[:1], split="train")
    ds.prefetch()
    fake_s3.server.requests.clear()
    assert list(cs.open(ds.url)) == SAMPLES[:1]
    assert all("versions" in request.target for request in fake_s3.server.requests)
