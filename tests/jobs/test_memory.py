"""Jobs hold buffers, and not their data."""

import json
import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkstore as cs
from tests.support import run_python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

ROWS = 4_000_000
# Unlike ru_maxrss, this does not start from the parent's size.
PEAK = "print(int(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0]) >> 10)"


def peak_mib(code, *arguments):
    program = f"import sys, chunkstore as cs\n{code}\n{PEAK}"
    return int(run_python(program, *arguments, check=True).stdout)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    url = tmp_path_factory.mktemp("memory") / "data"
    with cs.create(url) as writer:
        for start in range(0, ROWS, ROWS // 8):
            writer.extend({"n": np.arange(start, start + ROWS // 8)})
    return url


def test_copy(many, tmp_path):
    assert peak_mib("cs.copy(cs.open(sys.argv[1]), sys.argv[2], workers=1)", many, tmp_path / "copy") < 400


def test_derive(many):
    code = (
        "cs.derive(cs.open(sys.argv[1]).select('n'), lambda own: [1] * len(own), into='one', batch_size=4096)"
    )
    assert peak_mib(code, many) < 400
    assert cs.open(many).fields["one"].length == ROWS


def test_join(many, tmp_path):
    pq.write_table(pa.table({"n": np.arange(ROWS)[::-1], "score": np.ones(ROWS)}), tmp_path / "a.parquet")
    code = "with cs.edit(sys.argv[1]) as writer: writer.join(sys.argv[2], on='n')"
    assert peak_mib(code, many, tmp_path / "a.parquet") < 600
    assert cs.open(many).fields["score"].length == ROWS


def test_json_lines(tmp_path):
    path = tmp_path / "a.jsonl"
    path.write_text(8000 * (json.dumps({"text": os.urandom(1560).hex() + "\u2019"}) + "\n"))
    files = [tmp_path / f"{number}.jsonl" for number in range(10)]
    for file in files:
        file.hardlink_to(path)
    code = "with cs.create(sys.argv[1]) as writer: writer.extend(sys.argv[2:])"
    of_75_mb, of_250_mb = (peak_mib(code, tmp_path / str(count), *files[:count]) for count in (3, 10))
    assert of_250_mb - of_75_mb < 100
