from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import chunkstore as cs
from tests.support import build, write_shards


def letters(letter, count, url=None):
    return build(url or cs.MemoryStorage(), [{"__key__": f"{letter}{n}", "n": n} for n in range(count)])


def epoch(loader):
    return [sample["__key__"] for batch in loader for sample in batch]


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_weights_give_exact_shares_and_the_same_resume(shuffle):
    mixed = cs.mix({"a": letters("a", 10), "b": letters("b", 200)}, weights=[0.7, 0.3], epoch_size=100)
    assert [(s.name, s.per_epoch, s.passes) for s in mixed.summary()] == [("a", 70, 7), ("b", 30, 0.15)]
    whole = epoch(cs.Loader(mixed, 8, shuffle=shuffle))
    assert Counter(Counter(whole).values()) == {7: 10, 1: 30}
    list(islice(loader := cs.Loader(mixed, 8, shuffle=shuffle), 5))
    (resumed := cs.Loader(mixed, 3, shuffle=shuffle)).load_state_dict(loader.state_dict())
    assert epoch(resumed) == whole[40:]
    assert all(sample["__source__"] == sample["__key__"][0] for sample in next(iter(loader)))


def test_without_weights_sources_take_turns_until_all_are_used_up():
    assert epoch(cs.Loader(cs.mix([letters("a", 2), letters("b", 4)]), 4)) == [
        "a0",
        "b0",
        "a1",
        "b1",
        "b2",
        "b3",
    ]


@pytest.fixture
def load(tmp_path):
    letters("a", 40, tmp_path / "a")
    write_shards(tmp_path / "tars/x", 2, 5)
    write_shards(tmp_path / "tars/y", 2, 5)

    def run(text, **options):
        (tmp_path / "train.ds.yml").write_text(text)
        return cs.load_mix(tmp_path / "train.ds.yml", **options)

    return run


def test_a_mix_file_of_datasets_and_shards(load, tmp_path):
    text = """
prefix: tars/
epoch: 1e2
datasets:
  - {name: stored, url: a, version: 1, fields: [n], probability: 0.4, cachesize: 1GB, nworkers: 3}
  - name: tars
    buckets: [x/, y/]
    shards: s-{000..001}.tar
    fields: [cls]
    probability: 0.6
    cachedir: cache
    split_by_node: true
"""
    mixed = load(text)
    samples = [sample for batch in cs.Loader(mixed, 10, shuffle=True) for sample in batch]
    assert Counter((s["__source__"], *s) for s in samples) == {
        ("stored", "__key__", "n", "__source__"): 40,
        ("tars", "__key__", "cls", "__source__"): 60,
    }
    assert len(list((tmp_path / "cache/shards").glob("*/versions"))) == 1


def test_ranks_that_start_together_import_once_and_share_states_across_machines(
    load, tmp_path, cache_dir, monkeypatch
):
    load("datasets: [{url: a}]")
    (tmp_path / "train.ds.yml").write_text("datasets:\n- shards: tars/x/*.tar")
    with ThreadPoolExecutor(4) as pool:
        mixes = list(pool.map(cs.load_mix, [tmp_path / "train.ds.yml"] * 4))
    assert len(list(cache_dir.glob("shards/*/versions/9*"))) == 1
    monkeypatch.setenv("CHUNKSTORE_CACHE_DIR", str(tmp_path / "another machine"))
    next(iter(loader := cs.Loader(mixes[0], 4)))
    (elsewhere := cs.Loader(cs.load_mix(tmp_path / "train.ds.yml"), 4)).load_state_dict(loader.state_dict())
    assert epoch(elsewhere) == [f"{n:06d}" for n in range(4, 10)]


def test_the_sampling_keys(load):
    def two_epochs(keys):
        loader = cs.Loader(load(f"datasets: [{{url: a, {keys}}}]"), 7)
        return epoch(loader), epoch(loader)

    plain = [f"a{n}" for n in range(40)]
    one, two = two_epochs("subsample: 0.25")
    assert len(set(one)) == len(set(two)) == len(one) == 10
    assert set(one) != set(two)
    assert two_epochs("epoch: 100")[0] == (plain * 3)[:100]
    assert 10 < len(set(two_epochs("resampled: true")[0])) < 40
    one, two = two_epochs("shuffle: 5000")
    assert one == two != plain
    one, two = two_epochs("epoch_shuffle: yes")
    assert one != two
    assert sorted(one) == sorted(two) == sorted(plain)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "datasets: [{url: a}, {name: b, url: a, probabilty: 1}]",
            r"entry 2 \('b'\).*'probabilty'.*'probability'",
        ),
        ("datasets: [{url: a, subsample: 2}]", "entry 1.*'subsample'"),
        ("datasets: [{url: a, shards: b}]", "entry 1 needs either"),
        ("datasets: [{url: a, url: b}]", "given twice"),
        ("datasets: [{url: nowhere}]", "entry 1.*no dataset"),
        ("datasets: [{shards: none.tar}]", "entry 1.*does not exist"),
        ("datasets: [{url: a, fields: [m]}]", "entry 1.*no field 'm'"),
        ("datasets: [{shards: 'pipe:true'}]", "allow_pipe=True"),
        ("prefix: 'pi'\ndatasets: [{shards: 'pe:true'}]", "allow_pipe=True"),
        ("datasets: [{shards: 'a.tar::pipe:true'}]", "allow_pipe=True"),
        ("datasets: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("", "not a mix file"),
        ("datasets: [{url: a, probability: 1}, {url: a}]", "entry 2 has no 'probability'"),
        ("datasets: [{url: a, probability: 1, epoch: 5}]", "remove either"),
        ("datasets: [{url: a, probability: 1}, {url: a, probability: 1e-9}]", "'1' would never be seen"),
    ],
)
def test_a_wrong_mix_file_names_the_entry_and_the_key(load, text, words):
    with pytest.raises(cs.ChunkstoreError, match=words):
        load(text)


def test_a_command_runs_only_when_allowed(load, tmp_path):
    assert len(load(f"datasets: [{{shards: 'pipe:cat {tmp_path}/tars/x/s-000.tar'}}]", allow_pipe=True)) == 5


def test_a_mix_selects_decodes_and_iterates():
    labels = build(cs.MemoryStorage(), [{"cls": b"%d" % n, "txt": b"t"} for n in range(100)])
    mixed = cs.mix({"a": labels[:10], "b": labels[10:]}, weights=[1, 2], epoch_size=150)
    view = mixed.select("cls").decode()
    assert view.summary() == mixed.summary()
    assert list(view) == [sample for batch in cs.Loader(view, 7) for sample in batch]
    assert [sample["cls"] for sample in view] == [int(sample["cls"]) for sample in mixed]
    assert {key for sample in view for key in sample} == {"__key__", "cls", "__source__"}
