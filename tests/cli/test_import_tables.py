"""`chunkstore import` tells tables from shards and from folders of media."""

import json
import shlex

import pytest
from typer.testing import CliRunner

import chunkstore as cs
from chunkstore.cli.app import app
from tests.support import write_shards
from tests.tables.test_json_import import put
from tests.tables.test_table_sources import parquet


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return result.stderr if status else result.stdout

    return run


@pytest.mark.parametrize(
    ("sources", "said"),
    [
        ("web", "2 samples from 2 tables"),
        ("'web/part-*'", "2 samples from 2 tables"),
        ("rows.json", "1 sample from 1 table"),
        ("repo", "split train: 1 sample"),
        ("words.txt --names word", "2 samples from 1 table"),
        ("shards", "from 3 shards"),
        ("'shards/*'", "from 3 shards"),
        ("list.json", "from 1 shard"),
        ("sounds", "--layout flat"),
    ],
)
def test_the_import_is_chosen_by_the_sources(run, tmp_path, sources, said):
    for number in range(2):
        put(tmp_path / f"web/part-{number}.jsonl", [{"n": number}])
    put(tmp_path / "rows.json", b'[{"shard": "a.tar"}]')
    put(tmp_path / "words.txt", b"cat\ndog\n")
    put(tmp_path / "repo/README.md", b"Pets")
    put(tmp_path / "repo/assets/banner.png", b"")
    parquet(tmp_path / "repo/data/train-00000-of-00001.parquet", {"n": [1]})
    write_shards(tmp_path / "shards")
    parquet(tmp_path / "shards/0.parquet", {"n": [1]})
    put(tmp_path / "list.json", json.dumps(["shards/s-000.tar"]).encode())
    put(tmp_path / "sounds/a.wav", b"")
    put(tmp_path / "sounds/metadata.csv", b"file_name,n\na.wav,1")
    assert said in run(f"import {sources} out")


def test_flags_for_tables(run, tmp_path):
    put(tmp_path / "a.tsv", b"a dog\t1\nshort\n")
    put(tmp_path / "b.tsv", b"a cat\t2\n")
    assert "--names" in run("import a.tsv out", 1)
    assert "names a table" in run("import a.tsv b.tsv", 2)
    assert "--in-place is for shards" in run("import a.tsv out --in-place", 2)
    line = "import a.tsv b.tsv out --names text,n --delimiter tab --id-from n --on-error skip --part"
    assert run(f"{line} 1/2") == "Did share 1 of 2 (1 sample). Still to come: 0.\n"
    assert "bad rows left out: 1" in run(f"{line} 0/2")
    put(tmp_path / "c.csv", b"2;1,500\n")
    run("join out c.csv --names __key__,score --decimal ,")
    assert cs.open("out")["2"] == {"__key__": "2", "text": "a cat", "n": "2", "score": 1.5}
    assert "Still to come: 1." in run("copy out copied --part 0/2")
    assert "Copied 2 samples" in run("copy out copied --part 1/2")
