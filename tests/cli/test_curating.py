"""query, join, delete, save-view, --where and --ids."""

import json
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import chunkstore as cs
from chunkstore.cli.app import app
from tests.support import read_with_webdataset, write_tar


def run(line, status=0, **options):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False, **options)
    assert result.exit_code == status, result.stderr
    if status:
        return result.stderr
    return json.loads(result.stdout) if "--json" in line else result.stdout


def sample(number):
    document = {
        "uid": f"{number * 7919:032x}",
        "width": 64 * number,
        "status": "success",
        "error_message": None,
    }
    values = {
        "jpg": bytes([number]) * 4000,
        "json": json.dumps(document).encode(),
        "txt": b"photo %d" % number,
    }
    return {"__key__": f"{number:09d}"} | values


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shard in range(2):
        samples = map(sample, range(10 * shard, 10 * shard + 10))
        members = [
            (f"{own['__key__']}.{name}", own[name]) for own in samples for name in ("jpg", "json", "txt")
        ]
        write_tar(tmp_path / f"shards/{shard:05d}.tar", members)
    run("import shards data --in-place")


@pytest.mark.parametrize("table", ["'scores/*.parquet'", "scores/1.parquet scores/0.parquet", "scores"])
def test_the_recipe_gives_webdataset_exactly_the_chosen_samples(table):
    Path("scores").mkdir()
    for part in range(2):
        numbers = range(19 - part, 0, -2)
        columns = {"uid": [f"{n * 7919:032x}" for n in numbers], "clip": [n % 5 / 10 for n in numbers]}
        pq.write_table(pa.table(columns), f"scores/{part}.parquet")
    assert run(f"join data {table} --on json.uid --json") == {"matched": 19, "unmatched": 1, "unused_rows": 0}
    condition = "clip > 0.2 AND json.width >= 512"
    paths = run(f"export data good/%06d.tar --where '{condition}' --shuffle-seed 0 --json")["paths"]
    found = sorted(read_with_webdataset(paths), key=lambda own: own["__key__"])
    assert found == [sample(n) | {"clip.json": b"%.1f" % (n % 5 / 10)} for n in (8, 9, 13, 14, 18, 19)]


def test_a_query_gives_a_table_json_or_parquet():
    sql = "'SELECT json.status, sum(json.width) AS total, min(jpg) AS jpg FROM samples GROUP BY 1'"
    assert run(f"query data {sql}").split()[:5] == ["status", "total", "jpg", "success", "12160"]
    assert run(f"query data {sql} --json")[0]["total"] == 12160
    assert run("query data 'SELECT count(*) AS n FROM samples' --json") == [{"n": 20}]
    assert run("query data 'FROM samples WHERE false' --json") == []
    assert "STRUCT(uid VARCHAR" in run("query data 'DESCRIBE samples'")
    assert "20 rows" in run("query data 'FROM samples' --parquet out/all.parquet")
    assert pq.read_table("out/all.parquet")["jpg"][3].as_py() == sample(3)["jpg"]
    assert "--overwrite" in run("query data 'SELECT 1' --parquet out/all.parquet", 1)
    assert "Conversion" in run("query data 'SELECT txt::INT FROM samples' --parquet out/bad.parquet", 2)
    assert [path.name for path in Path("out").iterdir()] == ["all.parquet"]
    assert "Did you mean txt?" in run("query data 'SELECT text FROM samples'", 1)
    assert "only reads" in run("""query data "COPY samples TO 'x.csv'" """, 2)
    assert "failed" in run("""query data "FROM 'out/all.parquet'" """, 2)


@pytest.mark.parametrize(
    "text",
    [
        "000000012\n000000003\n",
        "\ufeff000000012\r\n\r\n000000003",
        '__key__\n"000000012"\n 000000003 \n000000012\n',
    ],
)
def test_a_list_of_ids_as_people_save_it(text):
    Path("ids.txt").write_bytes(text.encode())
    assert (
        run("ls data --ids ids.txt")
        == run("ls data --ids -", input=text.encode())
        == "000000012\n000000003\n"
    )


def test_both_flags_choose_for_every_command():
    Path("ids.txt").write_text("000000012\n000000003\n000000015\n")
    choice = "--ids ids.txt --where 'json.width > 200'"
    run(f"copy data copied {choice}")
    run(f"save-view data few {choice}")
    assert run(f"export data %d.tar {choice} --json")["samples"] == 2
    assert (
        run(f"ls data {choice}") == run("ls copied") == run("ls data --view few") == "000000012\n000000015\n"
    )
    assert run(f"delete data {choice} --dry-run") == "Would delete 2 of 20 samples.\n"
    assert run(f"delete data {choice} --json") == {"deleted": 2, "left": 18, "version": 2, "dry_run": False}
    assert "000000012" not in cs.open("data")


def test_a_wrong_choice_deletes_nothing():
    assert "--where or --ids" in run("delete data", 2)
    assert "A condition is SQL" in run("delete data --where ''", 2)
    Path("ids.txt").write_text("000000001\n7\n")
    assert "'7', on line 2 of ids.txt" in run("delete data --ids ids.txt", 1)
    Path("ids.txt").write_text("000000001\n", "utf-16")
    assert "UTF-8" in run("delete data --ids ids.txt", 2)
    Path("ids.txt").write_text("")
    assert "Deleted 0 of 20" in run("delete data --ids ids.txt")
    assert cs.open("data").version == 1


def test_ids_may_come_from_a_field():
    run("import shards named --id-from json.uid")
    assert run("ls named -n 1") == "0" * 32 + "\n"


def test_a_condition_on_an_older_version_must_still_hold():
    with cs.edit("data") as writer:
        writer.update(3, {"txt": "mended"})
    for flag in ("--dry-run", ""):
        assert "changed field 'txt'" in run(
            f"""delete data --version 1 --where "txt = 'photo 3'" {flag}""", 1
        )
    assert run("""delete data --version 1 --where "txt = 'photo 4'" --json""")["deleted"] == 1


def test_one_odd_value_makes_no_delete_take_other_samples():
    with cs.create("mixed") as writer:
        for key, lang in {"a": "en", "b": "de", "c": False}.items():
            writer.append({"__key__": key, "json": json.dumps({"lang": lang}).encode()})
    run("""delete mixed --where "json.lang != 'en'" """)
    assert list(cs.open("mixed").keys()) == ["a", "c"]


def test_a_join_that_matches_nothing_fails():
    Path("scores.csv").write_text("__key__,score\nother,1\n")
    assert "No row matches" in run("join data scores.csv", 1)
