"""`map` writes what a loop over a `Writer` would."""

import io
import json
import multiprocessing
import os
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
from tests.jobs.work import reshape
from tests.support import build, exact


@pytest.fixture
def ds():
    samples = [{"__key__": f"{number:03}", "x": number} for number in range(40)]
    return build(cs.MemoryStorage(), samples, attrs={"classes": ["a"]})


def by_hand(ds):
    samples = []
    for sample in ds:
        result = reshape(sample)
        if isinstance(result, list):
            samples += [{"__key__": f"{sample['__key__']}_{n}", **own} for n, own in enumerate(result)]
        elif result:
            samples.append(result)
    return build(cs.MemoryStorage(), samples)


@pytest.mark.parametrize(
    "options", [{}, {"workers": 3}, {"batch_size": 7}, {"executor": ThreadPoolExecutor(2)}], ids="".join
)
def test_it_keeps_drops_and_splits_in_order(ds, options, tiny_thresholds):
    function = (lambda batch: map(reshape, batch)) if "batch_size" in options else reshape
    store = cs.MemoryStorage()
    report = cs.map(ds[::-1], function, store, **options)
    made = cs.open(store)
    assert exact(list(made)) == exact(list(by_hand(ds[::-1])))
    assert (report.samples, report.dropped, report.committed) == (len(made), 6, True)
    assert (made.version, made.attrs, made["010_2"]["piece"].tolist()) == (1, ds.attrs, [0, 1])


def test_it_shrinks_images_in_processes(tmp_path):
    def shrink(sample):
        sample["jpg"].thumbnail((4, 4))
        return sample

    def to_png(image):
        file = io.BytesIO()
        image.save(file, "PNG")
        return file.getvalue()

    pictures = [{"jpg": Image.new("RGB", (40, 30), (number, 0, 0))} for number in range(0, 250, 10)]
    ds = build(tmp_path / "large", pictures).decode("pil")
    tmp_path /= "small"
    cs.map(ds, shrink, tmp_path, encoders={"jpg": to_png}, workers=2)
    assert [sample["jpg"] for sample in cs.open(tmp_path)] == [to_png(shrink(sample)["jpg"]) for sample in ds]
    assert max(Image.open(io.BytesIO(cs.open(tmp_path)[0]["jpg"])).size) == 4


def test_by_default_one_thread_calls_the_function_so_its_state_holds(ds):
    seen = set()
    threads = set()

    def first_of_each(sample):
        threads.add(threading.get_ident())
        is_new = sample["x"] % 3 not in seen
        seen.add(sample["x"] % 3)
        return sample if is_new else None

    assert cs.map(ds, first_of_each, cs.MemoryStorage()).samples == 3
    assert threads == {threading.get_ident()}


def test_a_buffer_that_the_function_uses_again_is_stored_as_it_was(ds):
    buffer = np.zeros(2, np.int64)

    def fill(sample):
        buffer[:] = sample["x"]
        return {"x": buffer}

    cs.map(ds, fill, store := cs.MemoryStorage())
    assert cs.read_array("x", store).tolist() == [[number] * 2 for number in range(40)]


@pytest.mark.parametrize("batch_size", [None, 8])
def test_an_error_names_its_sample_and_finished_work_is_kept(ds, batch_size):
    calls = []

    def invert(sample):
        calls.append(sample["x"])
        return {"y": 1 / (sample["x"] - 29)}

    function = (lambda batch: list(map(invert, batch))) if batch_size else invert
    store = cs.MemoryStorage()
    with pytest.raises(ZeroDivisionError, match="for sample '029'"):
        cs.map(ds, function, store, job="invert", batch_size=batch_size)
    with pytest.raises(cs.DatasetNotFoundError):
        cs.open(store)
    calls.clear()
    with pytest.warns(UserWarning, match="'029' was left out: ZeroDivisionError"):
        report = cs.map(ds, function, store, job="invert", batch_size=batch_size, on_error="skip")
    assert (report.samples, len(report.errors), report.dropped) == (39, 1, 0)
    assert (min(calls), report.resumed) == ((24, 3) if batch_size else (29, 29))
    assert cs.read_array("y", store).tolist() == [1 / (x - 29) for x in range(40) if x != 29]


def test_work_is_reused_only_under_the_same_name_and_for_the_same_input(ds):
    def adding(amount, fails):
        return lambda sample: {"y": sample["x"] + amount + 0 // (not fails or sample["x"] < 30)}

    for first, second, view in [(None, None, ds), ("a", "b", ds), ("a", "a", ds[1:])]:
        store = cs.MemoryStorage()
        with pytest.raises(ZeroDivisionError):
            cs.map(ds, adding(100, True), store, job=first)
        assert cs.map(view, adding(200, False), store, job=second).resumed == 0
        assert cs.read_array("y", store).min() >= 200
    assert cs.map(view, adding(300, False), store, job="a").unchanged
    with pytest.raises(cs.DatasetExistsError, match="append=True"):
        cs.map(view, adding(300, False), store)


def test_what_an_earlier_run_has_skipped_is_not_passed_over_unasked(ds):
    store = cs.MemoryStorage()
    with pytest.warns(UserWarning, match="'003' was left out"):
        cs.map(ds, lambda sample: {"y": 1 / (sample["x"] - 3)}, store, job="a", part=(0, 2), on_error="skip")
    for number in (0, 1):
        report = cs.map(ds, lambda sample: {"y": 1.0}, store, job="a", part=(number, 2))
    assert (report.samples, report.errors) == (40, [])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda sample: sample["x"], "For sample '000' the function gave a int"),
        (lambda sample: [sample, None], "gave a NoneType"),
        (lambda sample: [sample, sample], "several samples with the id '000'"),
        (lambda sample: {"__key__": "same"}, "'same' would be in the dataset twice"),
        (lambda sample: {"__key__": 7}, "An id must be a str"),
        (lambda sample: {"y": 0.5 if sample["x"] else 0}, "'y' gets int.* from some samples, and float"),
        (lambda sample: {"y": object()}, "of sample '000'"),
    ],
)
@pytest.mark.parametrize("workers", [1, 4])
def test_results_that_do_not_fit_are_refused_even_when_skipping(ds, function, message, workers):
    store = cs.MemoryStorage()
    with pytest.raises(cs.SchemaError, match=message if workers == 1 else None):
        cs.map(ds, function, store, on_error="skip", workers=workers)
    assert not list(store.list("versions/"))


def test_wrong_arguments(ds):
    store = cs.MemoryStorage()
    with pytest.raises(cs.SchemaError, match="one result for each"):
        cs.map(ds, lambda batch: batch[1:], store, batch_size=4)
    for arguments, options, message in [
        (("path", dict), {}, "takes a Dataset"),
        ((ds, None), {}, "takes a function"),
        ((ds, dict), {"part": (0, 2)}, "needs job="),
        ((ds, dict), {"job": ""}, "job must be a name"),
        ((ds, dict), {"encoders": {"x": 1}}, "encoders"),
    ]:
        with pytest.raises(cs.UsageError, match=message):
            cs.map(*arguments, store, **options)


def test_it_appends_in_the_types_that_the_dataset_has(ds):
    store = cs.MemoryStorage()
    build(store, [{"__key__": "first", "x": 0.5}], split="train")
    cs.map(ds[:2], dict, store, append=True, split="train")
    assert exact(cs.open(store, split="train").field("x").values()) == exact([0.5, 0.0, 1.0])


def test_nothing_in_gives_an_empty_dataset(ds):
    assert cs.map(ds[:0], dict, store := cs.MemoryStorage()).committed
    assert len(cs.open(store)) == 0


def test_a_generator_may_yield_one_dict_again(ds):
    def pieces(sample):
        del sample["__key__"]
        for sample["piece"] in range(3):
            yield sample

    store = cs.MemoryStorage()
    cs.map(ds[:2], pieces, store)
    assert [sample["piece"] for sample in cs.open(store)] == [0, 1, 2, 0, 1, 2]


@pytest.mark.parametrize("batch_size", [None, 4])
def test_damage_is_not_skipped_as_a_fault_of_the_samples(batch_size, tmp_path):
    (tmp_path / "tars").mkdir()
    cs.export_tars([{"__key__": f"{n}", "bin": bytes(70_000)} for n in range(5)], tmp_path / "tars/0.tar")
    cs.import_tars(tmp_path / "tars", tmp_path / "index", in_place=True)
    (tmp_path / "tars/0.tar").unlink()
    ds = cs.open(tmp_path / "index")
    with pytest.raises(cs.CorruptionError, match="is missing"):
        cs.map(ds, lambda given: given, tmp_path / "out", batch_size=batch_size, on_error="skip")
    with pytest.raises(cs.CorruptionError, match="is missing"):
        cs.derive(ds, lambda batch: [1] * len(batch), into="one", on_error="skip")


@pytest.mark.slow
def test_each_process_loads_its_own_model_once(tmp_path):
    ds = build(tmp_path / "in", [{"x": number} for number in range(300)])
    caller = os.getpid()
    loaded = {}

    def predict(sample):
        if not loaded:
            loaded.update(model=threading.Lock(), token=os.urandom(8))
        if os.getpid() != caller and sample["x"] > 200:
            (tmp_path / "late").touch()
        # The caller holds on to its task, so the other process gets several.
        while os.getpid() == caller and not (tmp_path / "late").exists():
            time.sleep(0.01)
        return {"pid": os.getpid(), "token": loaded["token"]}

    cs.map(ds, predict, tmp_path / "out", workers=2)
    made = cs.open(tmp_path / "out")
    assert len({sample["pid"] for sample in made}) == len({sample["token"] for sample in made}) == 2


class RefusalError(Exception):
    def __init__(self, status, reason):
        super().__init__(f"{status} {reason}")


def fail(sample):
    if sample["x"] == 0:
        json.loads("{")
    if sample["x"] == 1:
        raise RefusalError(429, "too many")
    raise ValueError("locked", threading.Lock())


@pytest.mark.slow
def test_any_error_of_another_process_names_its_sample(tmp_path):
    ds = build(tmp_path / "in", [{"__key__": f"s{number}", "x": number} for number in range(3)])
    expected = [
        (json.JSONDecodeError, "Expecting"),
        (cs.ChunkstoreError, "RefusalError: 429 too many"),
        (cs.ChunkstoreError, "ValueError: .*locked"),
    ]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for number, (kind, message) in enumerate(expected):
            with pytest.raises(kind, match=message) as caught:
                cs.map(ds[number : number + 1], fail, tmp_path / "out", executor=pool)
            assert caught.value.__notes__ == [f"This was raised for sample 's{number}'."]
            assert "in fail" in str(caught.value.__cause__)
        lock = threading.Lock()
        with pytest.raises(cs.UsageError, match=r"cannot be sent to another process: .*lock"):
            cs.derive(ds, lambda batch: [lock.locked()] * len(batch), into="locked", executor=pool)
