"""Folders of images, as people keep them."""

# ruff: noqa: E501

import warnings
from concurrent.futures import Executor, Future

import pytest

import chunkstore as cs


def plant(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(name.encode())
    return root


@pytest.fixture
def load(tmp_path):
    """Imports these files. Gives the report, the warnings, and each split's ids with their classes' names."""

    def load(names, **options):
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            report = cs.import_folder(plant(tmp_path / "in", names.split()), tmp_path / "data", **options)
        found = {}
        for split in report.splits or [None]:
            ds = cs.open(tmp_path / "data", split=split)
            for sample in ds:
                name = ds.attrs["classes"][sample["cls"]] if "cls" in sample else None
                found[f"{split}:{sample['__key__']}" if split else sample["__key__"]] = name
        return report, " ".join([*(str(one.message) for one in told), *report.notes]), found

    return load


@pytest.mark.parametrize(
    ("names", "layout", "doubtful", "wanted"),
    [
        ("cat/a.jpg dog/b.jpg", "classes", False, {"cat/a": "cat", "dog/b": "dog"}),
        ("a.jpg b.png", "flat", False, {"a": None, "b": None}),
        ("train/a.jpg test/c.jpg", "splits", False, {"train:a": None, "test:c": None}),
        ("train2017/a.jpg Val_Set/c.jpg", "splits", False, {"train2017:a": None, "Val_Set:c": None}),
        ("train/images/a.jpg val/images/b.jpg", "splits", False, {"train:images/a": None, "val:images/b": None}),
        ("train/cat/a.jpg val/dog/b.jpg", "splits/classes", True, {"train:cat/a": "cat", "val:dog/b": "dog"}),
        ("train/train/cat/a.jpg", "splits/classes", False, {"train:train/cat/a": "cat"}),
        (
            "train/cat/images/a.jpg val/images/b.jpg", "splits/classes", False,
            {"train:cat/images/a": "cat", "val:images/b": None},
        ),
        ("toy_train/a.jpg old_train/b.jpg", "classes", False, {"toy_train/a": "toy_train", "old_train/b": "old_train"}),
        ("cat/images/a.jpg dog/images/b.jpg", "classes", False, {"cat/images/a": "cat", "dog/images/b": "dog"}),
        ("cat/manx/a.jpg dog/pug/b.jpg", "classes", True, {"cat/manx/a": "cat", "dog/pug/b": "dog"}),
        ("images/a.jpg masks/a.png", "classes", True, {"images/a": "images", "masks/a": "masks"}),
        ("train/rgb/a.jpg train/masks/a.png", "splits/classes", True, {"train:rgb/a": "rgb", "train:masks/a": "masks"}),
        ("trainA/a.jpg testB/b.jpg", "classes", True, {"trainA/a": "trainA", "testB/b": "testB"}),
        ("00000/a.jpg 00001/b.jpg", "classes", True, {"00000/a": "00000", "00001/b": "00001"}),
        ("cat/a.jpg dog/test/b.jpg", "classes", True, {"cat/a": "cat", "dog/test/b": "dog"}),
        ("bus/a.jpg train/b.jpg", "classes", True, {"bus/a": "bus", "train/b": "train"}),
        ("pets/v1/cat/a.jpg pets/v1/dog/b.jpg", "classes", False, {"cat/a": "cat", "dog/b": "dog"}),
        ("pets/train/cat/a.jpg pets/val/cat/b.jpg", "splits/classes", False, {"train:cat/a": "cat", "val:cat/b": "cat"}),
        ("images/a.jpg images/b.jpg", "flat", False, {"a": None, "b": None}),
        ("a.jpg b.jpg old/c.jpg", "flat", True, {"a": None, "b": None, "old/c": None}),
        ("cat/train/a.jpg dog/test/b.jpg", "classes/splits", True, {"train:cat/a": "cat", "test:dog/b": "dog"}),
        (
            "one/cat/a.jpg one/dog/b.jpg two/cat/c.jpg", "splits/classes", True,
            {"one:cat/a": "cat", "one:dog/b": "dog", "two:cat/c": "cat"},
        ),
    ],
)  # fmt: skip
def test_the_layout_is_reported_and_one_in_doubt_must_be_named(
    load, tmp_path, names, layout, doubtful, wanted
):
    if doubtful:
        with pytest.raises(cs.UsageError, match=f"pass layout={layout!r}"):
            load(names)
        assert not (tmp_path / "data").exists()
    report, _, found = load(names, layout=layout if doubtful else None)
    assert (report.layout, found) == (layout, wanted)


@pytest.mark.parametrize(
    ("layout", "wanted"),
    [
        ("classes", {"train/x/a": "train", "test/y/b": "test"}),
        ("splits", {"train:x/a": None, "test:y/b": None}),
        ("splits/classes", {"train:x/a": "x", "test:y/b": "y"}),
        ("classes/splits", {"x:train/a": "train", "y:test/b": "test"}),
        ("flat", {"train/x/a": None, "test/y/b": None}),
    ],
)
def test_a_layout_that_is_given_is_used_with_no_warning(load, layout, wanted):
    assert load("train/x/a.jpg test/y/b.jpg", layout=layout)[1:] == ("", wanted)


def test_a_layout_that_does_not_fit_is_refused(load, tmp_path):
    with pytest.raises(cs.ShardError, match="no images"):
        load("a.txt")
    with pytest.raises(cs.ShardError, match=r"CLASS/1\.jpg"):
        load("a.jpg", layout="classes")
    with pytest.raises(cs.UsageError, match="splits/classes"):
        load("a.jpg", layout="nested")
    assert not (tmp_path / "data").exists()


@pytest.mark.parametrize("layout", ["classes", "splits", "splits/classes", "classes/splits"])
def test_an_image_that_the_layout_leaves_out_is_refused_unless_skipped(load, tmp_path, layout):
    names = "a/b/1.jpg a/c/2.jpg stray.jpg"
    with pytest.raises(cs.ShardError, match=r"'stray\.jpg'.*on_error='skip'"):
        load(names, layout=layout)
    assert not (tmp_path / "data").exists()
    report, told, found = load(names, layout=layout, on_error="skip")
    assert (report.skipped, len(found), "stray.jpg" in told) == (1, 2, True)


def test_files_named_after_an_image_are_its_fields_and_others_are_named(load, tmp_path):
    report, told, _ = load(
        "cat/a.jpg cat/a.TXT cat/a.jpg.json cat/a.cls dog/b.jfif dog/Thumbs.db dog/desktop.ini "
        "dog/b.jfif:Zone.Identifier $RECYCLE.BIN/x.jpg dog/._b.jpg labels.csv cover.png",
        layout="classes",
        on_error="skip",
    )
    assert list(cs.open(tmp_path / "data")) == [
        {"__key__": "cat/a", "cls": 0, "jpg": b"cat/a.jpg", "txt": b"cat/a.TXT", "json": b"cat/a.jpg.json"},
        {"__key__": "dog/b", "cls": 1, "jpg": b"dog/b.jfif"},
    ]
    assert report.skipped == 3
    assert all(name in told for name in ("labels.csv", "cat/a.cls", "cover.png", "table="))


def test_a_caption_may_have_several_extensions(load, tmp_path):
    _, told, _ = load("a.jpg a.en.txt a.jpg.meta.json a.2.txt a.png.txt a.b.jpg a.b.txt")
    assert list(cs.open(tmp_path / "data")) == [
        {"__key__": "a.b", "jpg": b"a.b.jpg", "txt": b"a.b.txt"},
        {"__key__": "a", "jpg": b"a.jpg", "en.txt": b"a.en.txt", "meta.json": b"a.jpg.meta.json"},
    ]
    assert "left out: 'a.2.txt', 'a.png.txt'." in told


def test_a_class_that_no_training_image_has_is_named(load):
    with pytest.raises(cs.UsageError, match="a class of 'test/unknown', 'val/Cat2', which no training"):
        load("train/cat/a.jpg val/cat/b.jpg val/Cat2/c.jpg test/unknown/d.jpg")


def test_ids_are_unique_and_a_dataset_is_not_replaced(load, tmp_path):
    found = load("dog/1.JPEG dog/1.png cat/deep/2.jpg cat/3.jpg")[2]
    assert list(found) == ["cat/3", "cat/deep/2", "dog/1", "dog/1_png"]
    assert cs.open(tmp_path / "data")["dog/1"] == {"__key__": "dog/1", "jpg": b"dog/1.JPEG", "cls": 1}
    with pytest.raises(cs.DatasetExistsError):
        cs.import_folder(plant(tmp_path / "other", ["a.jpg"]), tmp_path / "data")


def test_splits_share_their_classes_and_a_shuffle_is_seeded(tmp_path):
    train = [f"train/{name}/{n}.jpg" for name in "ac" for n in range(20)]
    root = plant(tmp_path / "in", [*train, "val/b/0.jpg", "val/c/0.jpg"])
    orders = []
    for number, seed in enumerate((1, 1, 2)):
        cs.import_folder(root, tmp_path / str(number), layout="splits/classes", shuffle_seed=seed)
        orders.append(list(cs.open(tmp_path / str(number), split="train").keys()))
    one, same, other = orders
    assert one == same != other != sorted(one) == sorted(other)
    assert [cs.open(tmp_path / "0", split=split)["c/0"]["cls"] for split in ("train", "val")] == [2, 2]


def test_sounds_and_videos_are_samples_unless_named_after_another(load, tmp_path):
    _, _, found = load("bark/1.wav bark/1.txt purr/2.MP3 purr/3.mp4 purr/3.wav purr/4.jpg purr/4.mp4")
    assert found == {"bark/1": "bark", "purr/2": "purr", "purr/3": "purr", "purr/4": "purr"}
    fields = [sorted(sample.keys() - {"__key__", "cls"}) for sample in cs.open(tmp_path / "data")]
    assert fields == [["txt", "wav"], ["mp3"], ["mp4", "wav"], ["jpg", "mp4"]]


def test_each_split_s_metadata_gives_its_files_fields(tmp_path):
    root = plant(tmp_path / "in", ["train/a.jpg", "train/cafe\u0301.jpg", "test/a.jpg"])
    (root / "train/metadata.jsonl").write_text(
        '{"file_name": "./caf\\u00e9.jpg", "boxes": [[1, 2.5]], "n": 1}'
    )
    (root / "test/metadata.jsonl").write_text('{"file_name": "a.jpg", "n": 0.5}')
    report = cs.import_folder(root, tmp_path / "data")
    assert (report.skipped, report.notes) == (
        0,
        ["Imported without the table's fields: 1 file with no row."],
    )
    assert list(cs.open(tmp_path / "data", split="train").select("boxes", "n")) == [
        {"__key__": "a"},
        {"__key__": "cafe\u0301", "boxes": [[1, 2.5]], "n": 1},
    ]
    assert cs.open(tmp_path / "data", split="test")[0]["n"] == 0.5
    assert cs.import_folder(root, tmp_path / "bare", table=False).skipped == 2


def test_a_row_never_describes_a_namesake_in_another_split(tmp_path):
    root = plant(tmp_path / "in", ["train/1.jpg", "test/5.jpg"])
    (root / "train/metadata.csv").write_text("file_name,text\n1.jpg,a\n5.jpg,b\n")
    with pytest.raises(cs.SchemaError, match=r"line 3 .*no such image"):
        cs.import_folder(root, tmp_path / "data")


def test_a_table_that_was_named_chooses_the_files(tmp_path):
    root = plant(tmp_path / "in", ["train/1.mp3", "train/2.mp3", "test/3.mp3"])
    (table := tmp_path / "some.tsv").write_text("path\tsentence\n")
    with pytest.raises(cs.SchemaError, match="no rows"):
        cs.import_folder(root, tmp_path / "data", table=table, file_column="path")
    table.write_text("path\tsentence\n2.mp3\tHello\n")
    report = cs.import_folder(root, tmp_path / "data", table=table, file_column="path")
    assert (report.splits, report.skipped) == ({"train": 1}, 2)
    assert list(cs.open(tmp_path / "data", split="train").select("sentence")) == [
        {"__key__": "2", "sentence": "Hello"}
    ]


def test_the_layouts_of_common_voice_and_ljspeech(tmp_path, monkeypatch):
    monkeypatch.chdir(plant(tmp_path, ["cv/clips/1.mp3", "lj/wavs/LJ001-0001.wav", "lj/wavs/LJ001-0002.wav"]))
    (tmp_path / "cv/validated.tsv").write_text('path\tsentence\tup_votes\n1.mp3\t"Wait\t2\n')
    for number, (root, table) in enumerate([("cv/clips", "cv/validated.tsv"), ("cv", "validated.tsv")]):
        cs.import_folder(root, str(number), table=table, file_column="path")
        assert list(cs.open(str(number))) == [
            {"__key__": "1", "mp3": b"cv/clips/1.mp3", "sentence": '"Wait', "up_votes": 2}
        ]
    (tmp_path / "lj/metadata.csv").write_text('LJ001-0001|"In 1, he|"In one, he\nLJ001-0002|said."|said."\n')
    with pytest.raises(cs.SchemaError, match="names="):
        cs.import_folder("lj", "speech")
    cs.import_folder("lj", "speech", names=["file_name", "text", "spoken"])
    assert cs.open("speech").field("spoken").values() == ['"In one, he', 'said."']


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file_name,n\nc.jpg,1", "line 2 .*no such image"),
        ("file_name,n\na.jpg,1", "several files"),
        ("file_name,n\ncat/a.jpg,1\ncat\\a,2", "line 3 .*so does .*line 2"),
        ("file,n\ncat/a.jpg,1", "no column 'file_name'.*file_column="),
        ("file_name,cls\ncat/a.jpg,1", "Rename the column"),
    ],
)
def test_a_table_that_does_not_fit_the_files_is_refused(tmp_path, text, message):
    root = plant(tmp_path / "in", ["cat/a.jpg", "dog/a.jpg"])
    (root / "metadata.csv").write_text(text)
    with pytest.raises(cs.ChunkstoreError, match=message):
        cs.import_folder(root, tmp_path / "data")


class Counting(Executor):
    """Runs tasks in place, and fails those past a limit."""

    def __init__(self, limit=None):
        self.limit = limit
        self.tasks = 0

    def submit(self, function, *arguments):
        future = Future()
        self.tasks += 1
        if self.limit and self.tasks > self.limit:
            future.set_exception(InterruptedError())
        else:
            future.set_result(function(*arguments))
        return future


@pytest.mark.slow
def test_an_executor_gets_many_tasks_and_fewer_workers_resume_them(tmp_path):
    root = plant(tmp_path / "in", [f"{number}.jpg" for number in range(8192)])
    with pytest.raises(InterruptedError):
        cs.import_folder(root, tmp_path / "data", executor=Counting(limit=20), workers=2)
    report = cs.import_folder(root, tmp_path / "data", executor=(rest := Counting()), workers=1)
    assert report.resumed >= 20 and rest.tasks >= 12
    assert report.resumed + rest.tasks <= 8192 // 128
    assert sorted(map(int, cs.open(tmp_path / "data").keys())) == list(range(8192))
