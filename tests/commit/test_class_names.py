"""A commit tells a field's class names from those of a field whose name begins alike."""

import pytest

import chunkstore as cs
from chunkstore.api.writer import staging_of
from tests.support import build


@pytest.mark.parametrize("new", [None, "info"])
def test_a_field_leaves_the_names_within_a_field_of_a_longer_name(new):
    others = {"meta.json.kind.classes": ["cat", "dog"]}
    sample = {"__key__": "a", "meta": {"size": 0}, "meta.json": b'{"kind": 1}'}
    build(url := cs.MemoryStorage(), [sample], attrs=others | {"meta.size.classes": ["small"]})
    with cs.edit(url) as writer:
        writer.rename_field("meta", new) if new else writer.drop_field("meta")
    assert cs.open(url).attrs == others | ({"info.size.classes": ["small"]} if new else {})


@pytest.mark.parametrize("new", [None, "info"])
def test_so_it_does_with_names_that_are_not_committed_yet(new):
    build(url := cs.MemoryStorage(), [{"__key__": "a", "meta": {"size": 0}, "meta.x": {"kind": 1}}])
    with cs.edit(url) as writer:
        staging_of(writer).classes.update({"meta.x.kind": ["cat", "dog"], "meta.size": ["small"]})
        writer.rename_field("meta", new) if new else writer.drop_field("meta")
    others = {"meta.x.kind.classes": ["cat", "dog"]}
    assert cs.open(url).attrs == others | ({"info.size.classes": ["small"]} if new else {})
