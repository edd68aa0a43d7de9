"""Both forms of `block_checksums` give what xxhash gives for each block."""

import random
import sys
from itertools import accumulate, pairwise

import numpy as np
import pytest
import xxhash

from chunkstore.compiled import load
from chunkstore.format.hashing import block_checksums, plain_block_checksums

forms = pytest.mark.parametrize("form", [plain_block_checksums, block_checksums], ids=["plain", "chosen"])


@forms
@pytest.mark.parametrize(
    "sizes",
    [[], [0], list(range(1100)), [9000, 1, 300_000], [262_144] * 5],
    ids=lambda sizes: str(sum(sizes)),
)
def test_each_block_has_its_own_checksum(form, sizes):
    data = random.Random(0).randbytes(sum(sizes))
    bounds = pairwise(accumulate(sizes, initial=0))
    expected = [xxhash.xxh3_64_intdigest(data[start:end]) for start, end in bounds]
    for given in (data, memoryview(bytearray(data)), np.frombuffer(data, np.uint8).data):
        assert form(given, sizes).tolist() == form(given, np.array(sizes, np.int64)).tolist() == expected


@forms
def test_nothing_past_the_end_of_the_data_is_read(form):
    data = memoryview(b"abcdefgh")[:5]
    assert form(data, [3, 4, 1 << 40]).tolist() == list(map(xxhash.xxh3_64_intdigest, [b"abc", b"de", b""]))


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of xxhash may export nothing")
def test_the_compiled_form_finds_the_c_function_of_xxhash():
    module, form = load("chunkstore.format._hashing")
    if module is None:
        pytest.skip(form)
    assert module.IS_DIRECT
