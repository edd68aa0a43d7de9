"""Overviews, sorting, narrowing and lists of ids, on untidy values."""

import http.client
import json
import random
import shlex
from datetime import UTC, datetime, timedelta
from urllib.parse import urlencode, urlsplit

import numpy as np
import pytest
from typer.testing import CliRunner

import chunkstore as cs
from chunkstore.cli.app import app
from chunkstore.cli.choosing import chosen
from chunkstore.viewer import overviews
from chunkstore.viewer.messages import for_page
from tests.support import build, write_image_shards
from tests.viewer.pages import ask, fetch, ids_of, serving, stored


def overview(server, column, dataset=None):
    parameters = {"dataset": dataset or ask(server, "dataset")["token"], "column": column}
    lines = fetch(server, f"/api/overview?{urlencode(parameters)}")[1].splitlines()
    return [record for record in map(json.loads, lines) if "values" in record]


def counts_of(record):
    return {item["text"]: item["count"] for item in record["values"] + record["absent"]}


def untidy():
    values = [
        3,
        3.0,
        "3",
        True,
        None,
        2**60,
        2**60 + 1,
        "猫",
        "",
        [1],
        "x" * 500 + "a",
        "x" * 500 + "b",
        -1.5,
    ]
    documents = [json.dumps({"a": {"b.c": value}}).encode() for value in values]
    documents += [b'{"a": ', b"[]", b'{"a": 1}', b'\xef\xbb\xbf{"a": {"b.c": NaN}}', None]
    return stored(*({"__key__": f"{n:03}", "json": document} for n, document in enumerate(documents)))


def test_values_of_every_kind_are_counted_apart_and_each_narrows_to_its_samples():
    with serving(untidy()) as server:
        assert ask(server, "columns") == ["__key__", "json.a.b.c", "json", "json.a", "size of json"]
        (record,) = overview(server, "json.a.b.c")
        counts = counts_of(record)
        assert [counts[text] for text in ("3", '"3"', "true", '""', "猫", "NaN", str(2**60))] == [2] + [1] * 6
        assert (counts["missing"], counts["unreadable"]) == (4, 1)
        found = []
        for item in record["values"] + record["absent"]:
            own = ids_of(server, ask(server, "narrow", narrow=json.dumps(item["narrow"])))
            assert len(own) == item["count"]
            found += own
        assert sorted(found) == [f"{n:03}" for n in range(18)]


@pytest.mark.parametrize(
    "make",
    [
        lambda chance: chance.random(),
        lambda chance: chance.randrange(-30, 5),
        lambda chance: chance.lognormvariate(0, 5),
        lambda chance: chance.choice([1e308, -1e308, chance.random()]),
        lambda chance: 1 + chance.randrange(40) * 2e-16,
        lambda chance: np.float32(chance.random()),
        lambda chance: datetime(2020, 1, 1, tzinfo=UTC) + timedelta(chance.random() * 900),
    ],
)
def test_the_bars_of_a_histogram_hold_each_sample_once(make):
    chance = random.Random(0)
    with serving(stored(*({"x": make(chance)} for _ in range(150)))) as server:
        (record,) = overview(server, "x")
        assert 1 <= len(record["bars"]) <= 41
        found = [
            ids_of(server, ask(server, "narrow", narrow=json.dumps(bar["narrow"]))) for bar in record["bars"]
        ]
    assert list(map(len, found)) == [bar["count"] for bar in record["bars"]]
    assert len({key for own in found for key in own}) == sum(map(len, found)) == 150


def test_the_bars_of_times_begin_at_midnight():
    times = (datetime(2021, 1, 1, 5, tzinfo=UTC) + timedelta(7 * n) for n in range(100))
    with serving(stored(*({"when": time} for time in times))) as server:
        (record,) = overview(server, "when")
    assert record["bars"][1]["text"].count("-") == 4
    assert not any(":" in bar["text"] for bar in record["bars"])


def test_an_overview_has_class_names_and_sizes_and_says_when_it_is_of_a_sample(monkeypatch):
    monkeypatch.setattr(overviews, "FIRST_SAMPLE", 10)
    samples = [{"cls": b"%d" % (n % 3), "jpg": bytes(2000) if n else None} for n in range(60)]
    with serving(stored(*samples, attrs={"classes": ["cat", "dog"]})) as server:
        first, last = overview(server, "cls")
        assert [(own["read"], own["samples"]) for own in (first, last)] == [(10, 60), (60, 60)]
        assert counts_of(last) == {"cat": 20, "dog": 20, "2": 20, "missing": 0}
        dogs = ask(server, "narrow", narrow='{"column": "cls", "equal": 1}')
        assert dogs["text"] == "cls: dog"
        assert counts_of(overview(server, "size of jpg", dogs["token"])[-1]) == {"2.0 kB": 20, "missing": 0}
        monkeypatch.setattr(overviews, "MOST_LOCAL", 30)
        assert overview(server, "cls")[-1]["read"] == 30
        assert "no field or key 'clss'" in ask(server, "overview", column="clss")["error"]
        assert "wrong 'narrow'" in ask(server, "narrow", narrow="[")["error"]


def test_sorting_puts_what_has_no_value_last_in_either_direction():
    values = [5, "b", None, -1, "a", 5, 10]
    store = stored(*({"__key__": str(n), "json": {"v": value}} for n, value in enumerate(values)))
    with serving(store) as server:
        assert "".join(ids_of(server, ask(server, "sort", column="json.v"))) == "3056412"
        assert "".join(ids_of(server, ask(server, "sort", column="json.v", descending=1))) == "6053142"
        cards = ask(server, "page", start=0, count=3, show='["json.v"]')
        assert [card["values"][0]["text"] for card in cards] == ["5", "b", "missing"]


def test_a_list_of_ids_never_stands_for_other_samples():
    keys = ["007", "twin", "twin", " é ", "bad\udcff", "two\nlines"]
    store = stored(*({"__key__": key, "n": n} for n, key in enumerate(keys)), on_duplicate="keep")

    def listed(**bounds):
        token = ask(server, "narrow", narrow=json.dumps({"column": "n", **bounds}))["token"]
        return fetch(server, f"/api/ids?dataset={token}")[1]

    with serving(store) as server:
        assert listed(below=5) == b"007\ntwin\ntwin\n \xc3\xa9 \nbad\xff\n"
        assert b"also that of a sample which is not in this list" in listed(below=2)
        assert b"cannot be written on a line" in listed(least=5)
        cards = ask(server, "page", start=0, count=6)
        first = ask(server, "marked", rows="[4, 99]")
        assert first["absent"] == [99]
        both = ask(server, "marked", rows="[0]", earlier=first["token"])
        assert fetch(server, f"/api/ids?dataset={both['token']}")[1] == b"bad\xff\n007\n"
        twin = ask(server, "marked", rows="[1]")
        assert "'twin' is also that of" in ask(server, "ids", dataset=twin["token"])["error"]
    assert [card["markable"] for card in cards] == [True] * 5 + [False]


def test_a_list_never_takes_a_sample_whose_id_lacks_its_spaces_or_quotes(tmp_path):
    keys = ["a", "a ", '"a"', "b", " b", '" b"']
    build(tmp_path / "ds", [{"__key__": key, "n": 1} for key in keys])
    with serving(tmp_path / "ds") as server:
        token = ask(server, "marked", rows="[1, 2]")["token"]
        (tmp_path / "ids").write_bytes(fetch(server, f"/api/ids?dataset={token}")[1])
        token = ask(server, "marked", rows="[4]")["token"]
        assert "only by spaces or quotes" in ask(server, "ids", dataset=token)["error"]
    assert list(chosen(cs.open(tmp_path / "ds"), None, str(tmp_path / "ids")).keys()) == ["a ", '"a"']
    with cs.edit(tmp_path / "ds") as writer:
        writer.delete(["a ", '"a"'])
    with pytest.raises(cs.UnknownKeyError):
        chosen(cs.open(tmp_path / "ds"), None, str(tmp_path / "ids"))


def test_no_delete_is_offered_if_the_newest_version_lacks_some_of_the_samples():
    store = stored(*({"__key__": key, "n": 1} for key in "abc"))
    with serving(store) as server:
        kept, replaced, shared = (ask(server, "marked", rows=f"[{row}]")["token"] for row in range(3))
        with cs.edit(store, on_duplicate="keep") as writer:
            writer.delete("b")
            writer.extend({"__key__": ["b", "c"], "n": [2, 2]})
        assert ask(server, "deletable", dataset=kept) == {}
        assert "no longer has 1 of" in ask(server, "deletable", dataset=replaced)["obstacle"]
        assert ask(server, "deletable", dataset=shared) == {}
        build(store, [{"__key__": "a", "n": 3}], overwrite=True)
        assert "Version 3 no longer has" in ask(server, "deletable", dataset=kept)["obstacle"]


@pytest.mark.parametrize("commit", ["namesake", "replacement", "overwrite"])
def test_the_pages_command_deletes_no_other_sample_after_a_later_commit(tmp_path, commit):
    url = tmp_path / "ds"
    build(url, [{"__key__": key, "n": n} for n, key in enumerate("abc")])
    with serving(url) as server:
        token = ask(server, "marked", rows="[1]")["token"]
        (tmp_path / "ids").write_bytes(fetch(server, f"/api/ids?dataset={token}")[1])
        command = shlex.split(ask(server, "dataset")["commands"]["delete"])
    if commit == "overwrite":
        build(url, [{"__key__": "b", "n": 9}], overwrite=True)
    else:
        with cs.edit(url, on_duplicate="keep") as writer:
            writer.delete("b" if commit == "replacement" else "a")
            writer.append({"__key__": "b", "n": 9})
    for more in (["--dry-run"], []):
        result = CliRunner().invoke(app, [*command[1:], str(tmp_path / "ids"), *more])
        if commit == "namesake":
            assert result.exit_code == 0 and "1 of 3" in result.stdout
        else:
            assert result.exit_code and "Version 2 no longer has 1 of" in result.stderr
    left = {"namesake": [2, 9], "replacement": [0, 2, 9], "overwrite": [9]}
    assert cs.open(url).field("n").values() == left[commit]


@pytest.mark.parametrize("others", [[], [b"{"]])
def test_a_document_is_unreadable_whatever_is_read_with_it(others):
    documents = [b'{"a": 1}', b'{"a": 1, "b": "caf\xe9"}', *others]
    with serving(stored(*({"json": document} for document in documents))) as server:
        assert counts_of(overview(server, "json.a")[-1]) == {
            "1": 1,
            "missing": 0,
            "unreadable": 1 + len(others),
        }


def test_a_command_keeps_odd_names_as_they_are(tmp_path):
    url = tmp_path / "it's $(here); ok"
    build(url, [{"x": 1}], split="-a `b`")
    with serving(url) as server:
        command = ask(server, "dataset")["commands"]["delete"]
    assert shlex.split(command) == [
        "chunkstore",
        "delete",
        str(url),
        "--split=-a `b`",
        "--version=1",
        "--ids",
    ]


@pytest.mark.parametrize(
    "value",
    [
        [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [{"type": "text", "text": "Yes"}]},
        ],
        {"id": 1, "conversations": [{"from": "user", "value": "Hi"}, {"from": "assistant", "value": "Yes"}]},
    ],
)
def test_messages_read_as_a_conversation(value):
    turns = [["user", "Hi"], ["assistant", "Yes"]]
    with serving(stored({"data": value})) as server:
        assert ask(server, "page", start=0, count=1)[0]["chat"] == turns
        assert ask(server, "sample", position=0)["fields"][0]["chat"] == turns


def test_no_card_is_blank():
    samples = [{"jpg": b"x", "txt": b"a"}, {"json": b'{"a": 1}'}, {"mkv": b"\x1aE\xdf\xa3"}, {"avi": b"RIFF"}]
    with serving(stored(*samples)) as server:
        cards = ask(server, "page", start=0, count=4)
    assert [card["others"][0][0] for card in cards[1:]] == ["json", "mkv", "avi"]


def test_errors_are_in_words_for_the_page(tmp_path):
    assert for_page("Bad.\nVery. Pass decoders={'a': None} to it. Or wait.") == "Bad.\nVery. Or wait."
    paths, _ = write_image_shards(tmp_path / "tars", 1, 3)
    cs.import_tars(paths, tmp_path / "ds", in_place=True)
    paths[0].unlink()
    with serving(tmp_path / "ds") as server:
        (field,) = [own for own in ask(server, "sample", position=1)["fields"] if own["name"] == "jpg"]
    assert (field["kind"], field["size"]) == ("error", "")
    assert "--source-root" in field["text"]


def test_nothing_is_served_without_the_token():
    def get(path):
        connection = http.client.HTTPConnection(*server.server_address)
        connection.request("GET", path, headers={"Host": host})
        reply = connection.getresponse()
        return reply.status, reply.headers["Location"], reply.read()

    host = "localhost"
    with serving(stored({"txt": "secret"})) as server:
        for path in ("/", "/api/dataset", "//api/dataset", f"/{server.token[:-1]}/api/dataset", "/%C3%A9/"):
            status, _, body = get(path)
            assert (status, server.token.encode() in body) == (403, False)
        once = urlsplit(server.url_for_one_visit()).path
        assert [get(once)[:2] for _ in range(2)] == [(303, f"/{server.token}/"), (403, None)]
        host = "example.test"
        assert server.token.encode() not in get("/")[2]
