import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import chunkstore as cs
from chunkstore.cli.app import COMMANDS, app
from chunkstore.cli.wording import reword
from tests.support import ROOT, build, stored_bytes, write_image_shards, write_shards


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_shards(tmp_path / "in")

    def run(line, status=0):
        result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
        assert result.exit_code == status, result.stderr
        return json.loads(result.stdout) if "--json" in line else result.stderr if status else result.stdout

    return run


def test_the_main_job(run):
    assert "Imported 60 samples from 3 shards" in run(
        "import in data --chunk-size 4KiB --compression txt=zstd --attr a=1"
    )
    assert run("import in/s-{000..002}.tar data --json")["unchanged"]
    info = run("info data --json")
    assert (info["samples"], info["attrs"], info["fields"]["txt"]["compression"]) == (60, {"a": 1}, "zstd")
    assert "60 samples" in run("info data")
    assert run("ls data --start -2") == "000058\n000059\n"
    assert run("ls data -n 2 --json") == ["000000", "000001"]
    assert run("get data 000002 txt") == "caption 2 caption 2 "
    assert run("get data -p 1 --json") == {"__key__": "000001", "cls": 1, "txt": "caption 1 "}
    assert "caption 2" in run("get data 000002")
    assert run("verify data").startswith("OK: 60 samples")
    assert run("export data out/%d.tar --shards 2 --sidecars wids --post touch --json")["paths"] == [
        "out/0.tar",
        "out/1.tar",
    ]
    assert "nothing to mend" in run("repair data")
    run("restore data back")
    assert stored_bytes("back") == stored_bytes("in")


def test_versions(run):
    run("import in data")
    with cs.edit("data", message="drop one") as writer:
        writer.delete(0)
    assert "drop one" in run("log data")
    assert "rewrote" in run("compact data")
    assert run("gc data --older-than 0 --dry-run --json")["expired_versions"] == [1, 2]
    assert run("revert data 1 --json")["version"] == 4
    assert "Expired 3 versions" in run("gc data --older-than 0")
    assert [(v["version"], v["samples"]) for v in run("log data --json")] == [(4, 60), (5, 60)]


def test_class_folders_and_splits(run, tmp_path):
    for name in ("train/cat/1.jpg", "train/dog/2.jpg", "val/dog/3.jpg"):
        (tmp_path / "pets" / name).parent.mkdir(parents=True)
        (tmp_path / "pets" / name).write_bytes(b"image")
    assert run("import pets data --shuffle-seed 1 --json")["splits"] == {"train": 2, "val": 1}
    assert (
        list(run("info data --json")["splits"])
        == list(run("verify data --json")["splits"])
        == ["train", "val"]
    )
    assert run("get data dog/3 cls --split val --json") == 1
    assert "--split" in run("ls data", 1)


def test_failures_are_messages_with_flags_and_a_status(run, tmp_path):
    assert "There is no dataset" in run("info nowhere", 1)
    assert "names a shard" in run("import in/s-000.tar in/s-001.tar", 2)
    run("import in/s-000.tar data")
    assert "--append" in run("import in data", 1)
    assert "--position" in run("get data 5", 1)
    run("export data", 2)
    run("gc data --older-than soon", 2)
    (tmp_path / "in/s-001.tar").write_bytes(b"<html>")
    assert "s-001.tar is an HTML" in run("import in other", 1)
    (tmp_path / "data" / cs.open("data").field("cls").locate(0).chunk_names[0]).unlink()
    assert len(run("verify data --json", 1)["damaged_keys"]) == 20
    assert "chunkstore repair" in run("verify data", 1)
    assert len(run("repair data --json", 1)["lost_keys"]) == 20


def test_control_characters_do_not_reach_the_terminal(run):
    nasty = "a\x1b]0;owned\x07\x9b\u202e"
    build(
        "data", [{"__key__": nasty, nasty: nasty, "x": np.arange(3)}], attrs={nasty: nasty}, message=nasty
    ).save_view(nasty)
    for line in ("ls data", "info data", "get data -p 0", "log data"):
        assert "owned" in (shown := run(line))
        assert all(line.isprintable() for line in shown.splitlines())


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(run, command):
    assert "Usage:" in run(f"{command} --help")


def test_the_demo(run):
    assert "Each has the hash" in run("demo --folder 50%done")
    assert stored_bytes("50%done/restored") == stored_bytes("50%done/shards")
    assert "Imported 60 samples" in run("demo in")


def test_ctrl_c_stops_cleanly_and_a_terminal_shows_progress(tmp_path):
    terminal, own_end = pty.openpty()
    source = f"pipe:touch {tmp_path}/started; exec sleep 60"
    command = [sys.executable, "-m", "chunkstore", "import", source, tmp_path / "data"]
    options = {
        "env": os.environ | {"TERM": "xterm"},
        "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    }
    with subprocess.Popen(command, stderr=own_end, cwd=ROOT, **options) as job:
        while not (tmp_path / "started").exists() and job.poll() is None:
            time.sleep(0.02)
        job.send_signal(signal.SIGINT)
        assert job.wait(30) == 130
    shown = os.read(terminal, 1 << 16).decode()
    list(map(os.close, (terminal, own_end)))
    assert ("import" in shown, "Stopped. Run the same command again" in shown, "Traceback" in shown) == (
        True,
        True,
        False,
    )


def test_a_dash_exports_one_tar_to_standard_output(run, tmp_path):
    run("import in data")
    run("export data one.tar")
    result = CliRunner().invoke(app, ["export", "data", "-"])
    assert result.stdout_bytes == (tmp_path / "one.tar").read_bytes()
    assert "Exported 60 samples" in result.stderr
    assert "several shards" in run("export data - --max-count 9", 2)
    assert not (tmp_path / "-").exists()


def test_the_layout_of_images_is_told_and_can_be_chosen(run, tmp_path):
    for name in ("cat/manx/1.jpg", "dog/pug/2.jpg"):
        (tmp_path / "pets" / name).parent.mkdir(parents=True)
        (tmp_path / "pets" / name).write_bytes(b"image")
    result = CliRunner().invoke(app, ["import", "pets", "guessed"])
    assert result.exit_code == 2 and "pass --layout classes" in result.stderr
    assert run("import pets chosen --layout splits --json")["splits"] == {"cat": 1, "dog": 1}
    assert "--layout flat" in run("import pets/cat/manx flat")
    (tmp_path / "pets/stray.jpg").write_bytes(b"image")
    result = CliRunner().invoke(app, ["import", "pets", "some", "--layout", "classes"])
    assert result.exit_code == 1 and "stray.jpg" in result.stderr and "--on-error skip" in result.stderr
    assert run("import pets some --layout classes --on-error skip --json")["skipped"] == 1


def test_errors_name_commands(run):
    assert "`chunkstore import`" in run("info nowhere", 1)
    assert "names a shard" in run("info in/s-000.tar", 1)
    Path("mix.ds.yml").write_text("datasets: []")
    assert "mix file" in run("info mix.ds.yml", 1)
    run("import in data")
    assert "`chunkstore info`" in run("ls data --view none", 1)


@pytest.mark.parametrize(
    ("message", "wanted"),
    [
        ("Run gc(url, dry_run=True), or cs.verify.", "Run `chunkstore gc`, or `chunkstore verify`."),
        ("`history` lists them; use export_tars.", "`chunkstore log` lists them; use `chunkstore export`."),
        ("Pass on_error='skip' or max_count.", "Pass --on-error skip or --max-count."),
        ("Leave it out with select().", "Leave it out with --fields."),
        ("Pass storage_options={'verify': ...}.", "Pass --storage-option verify=...."),
        ("Use open(url).field('a').values().", "Use open(url).field('a').values() (in Python)."),
        ("Use load_mix.", "Use load_mix (in Python)."),
        ("No id 'a export_tars b' is open in /x/import_tars or a/split=b, nor .keys.", None),
    ],
)
def test_any_message_is_put_in_the_words_of_the_command_line(message, wanted):
    assert reword(message, COMMANDS, ["max_count", "fields"]) == (wanted or message)


def test_index_in_place_copy_compare_and_repair(run, tmp_path):
    _, samples = write_image_shards(tmp_path / "tars")
    assert "must be kept" in run("import tars index --in-place")
    assert f"of jpg stay in 3 tars under {(tmp_path / 'tars').resolve()}/" in run("info index")
    assert run("info index --json")["in_place"]["nbytes"] == sum(len(sample["jpg"]) for sample in samples)
    last_line = run("import tars memory://cli-index --in-place").splitlines()[-1]
    assert f"--source-root {(tmp_path / 'tars').resolve()}/" in last_line
    assert "--source-root" in run("export memory://cli-index out.tar", 2)
    assert run("verify memory://cli-index --source-root tars").startswith("OK")
    assert "Leave out --in-place," in run("import 'pipe:cat tars/s-000.tar' other --in-place", 2)

    assert "Copied 60 samples" in run("copy index data")
    assert run("copy index data --json")["unchanged"]
    assert "--append" in run("copy index data --fields cls", 1)
    assert run("copy index data both --fields cls --on-duplicate keep --json")["duplicates"] == 60
    with cs.edit("data") as writer:
        writer.update("000003", {"txt": b"new"})
        writer.delete("000004")
    assert run("diff data") == "1 removed sample:\n  000004\n1 changed txt value:\n  000003\n"
    assert run("diff data 2 1 --json")["added"] == ["000004"]

    (tmp_path / "data" / cs.open("data").field("jpg").locate(0).chunk_names[0]).unlink()
    assert "chunkstore repair URL SOURCE" in run("verify data", 1)
    assert "still damaged" in run("repair data", 1)
    assert "whole" in run("repair data tars/s-000.tar tars/s-001.tar --source tars/s-002.tar")
