"""NumPy's masked arrays as lists of ids and positions."""

import numpy as np
import pytest

import chunkstore as cs
from tests.support import build

SAMPLES = [{"__key__": key, "n": number} for number, key in enumerate("abc")]


@pytest.mark.parametrize("items", [[0, 1], ["a", "b"]])
def test_what_lies_under_the_mask_is_neither_read_nor_deleted(items):
    store = cs.MemoryStorage()
    build(store, SAMPLES)
    ds = cs.open(store)
    ids = np.ma.array(items, mask=[False, True])
    with cs.edit(store) as writer:
        for use in (ds.take, ds.subset, ds.field("n").values, writer.delete):
            with pytest.raises(cs.UsageError, match="masked entry"):
                use(ids)
    assert list(cs.open(store)) == SAMPLES
    assert ds.take(ids.compressed()) == SAMPLES[:1]
    assert ds.take(np.ma.array(items)) == SAMPLES[:2]
