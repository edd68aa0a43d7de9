"""Class names stay with their field, whichever fields come, go or are renamed."""

import json
import warnings

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkstore as cs
from chunkstore.codecs.labels import class_names
from chunkstore.jobs.runner import Runner
from tests.support import build

PETS = ["cat", "dog"]
SIZES = ["small", "large"]


def labelled(*fields, key="a", **attrs):
    build(url := cs.MemoryStorage(), [{"__key__": key} | dict.fromkeys(fields, 1)], attrs=attrs)
    return url


def table(field, names, key="a"):
    features = {field: {"_type": "ClassLabel", "names": names}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return pa.table({"__key__": [key], field: [0]}, metadata=metadata)


def names_in(url):
    ds = cs.open(url)
    return {field: class_names(ds.attrs, field, ds.fields) for field in ds.fields}


def test_an_export_names_the_right_field_after_another_is_added(tmp_path):
    url = labelled("label", classes=PETS)
    with cs.edit(url) as writer:
        writer.add_field("cls", [0])
    assert cs.open(url).attrs == {"label.classes": PETS}
    cs.export_tables(cs.open(url), tmp_path / "out.parquet")
    features = json.loads(pq.read_schema(tmp_path / "out.parquet").metadata[b"huggingface"])["info"]
    assert features == {"features": {"label": {"names": PETS, "_type": "ClassLabel"}}}


def test_a_job_that_adds_cls_leaves_the_names_with_label():
    derived, appended = labelled("label", classes=PETS), labelled("label", classes=PETS)
    cs.map(cs.open(derived), lambda sample: sample | {"cls": 0}, mapped := cs.MemoryStorage())
    cs.derive(cs.open(derived), lambda samples: [0], into="cls")
    cs.copy(cs.open(labelled("cls", key="b")), appended, append=True)
    for url in (derived, mapped, appended):
        assert names_in(url) == {"label": PETS, "cls": None}


@pytest.mark.parametrize("names", [PETS, SIZES], ids=["same", "other"])
def test_new_labels_may_bring_their_own_names(tmp_path, names):
    joined, assigned, imported = (labelled("label", classes=PETS) for _ in range(3))
    with cs.edit(joined) as writer:
        writer.join(table("cls", names))
    with cs.edit(assigned) as writer:
        writer.add_field("cls", [0])
        writer.attrs["cls.classes" if names is PETS else "classes"] = names
    pq.write_table(table("cls", names, "b"), tmp_path / "b.parquet")
    cs.import_tables(tmp_path / "b.parquet", imported, append=True)
    with cs.create(extended := cs.MemoryStorage()) as writer:
        writer.extend(table("label", PETS))
        writer.extend(table("cls", names, "b"))
    parts = [labelled("label", classes=PETS), labelled("cls", key="b", **{"cls.classes": names})]
    cs.copy(list(map(cs.open, parts)), copied := cs.MemoryStorage())
    for url in (joined, assigned, imported, extended, copied):
        assert names_in(url) == {"label": PETS, "cls": names}


@pytest.mark.parametrize(
    ("renames", "wanted"),
    [
        ("cls>", {"label": None, "size": SIZES}),
        ("cls>pet", {"pet": PETS, "label": None, "size": SIZES}),
        ("size>weight", {"cls": PETS, "label": None, "weight": SIZES}),
        ("cls>x size>cls x>size", {"size": PETS, "label": None, "cls": SIZES}),
        ("cls> size>cls", {"label": None, "cls": SIZES}),
        ("label> cls>label", {"label": PETS, "size": SIZES}),
    ],
)
def test_names_follow_renames_and_pass_to_no_other_field(renames, wanted):
    url = labelled("cls", "label", "size", classes=PETS, **{"size.classes": SIZES})
    with cs.edit(url) as writer:
        for old, new in (own.split(">") for own in renames.split()):
            writer.rename_field(old, new) if new else writer.drop_field(old)
    assert names_in(url) == wanted


@pytest.mark.parametrize("later", ["cls", "label"])
@pytest.mark.parametrize("key", ["classes", "cls.classes", "cls.kind.classes"])
def test_a_later_field_inherits_no_names_from_a_dropped_one(key, later):
    url = labelled("cls", "size", **{key: PETS, "size.classes": SIZES})
    with cs.edit(url) as writer:
        writer.drop_field("cls")
        writer.commit()
        writer.add_field(later, [0])
    assert cs.open(url).attrs == {"size.classes": SIZES}


def test_a_drop_keeps_the_names_for_a_replacement_and_what_its_commit_sets():
    replaced, named, counted = (labelled("cls", "size", classes=own) for own in (PETS, PETS, 2))
    with cs.edit(replaced) as writer:
        writer.drop_field("cls")
        writer.rename_field("size", "cls")
    with cs.edit(named) as writer:
        writer.drop_field("cls")
        writer.attrs["classes"] = SIZES
    with cs.edit(counted) as writer:
        writer.drop_field("cls")
    assert [cs.open(url).attrs["classes"] for url in (replaced, named, counted)] == [PETS, SIZES, 2]


@pytest.mark.parametrize("key", ["classes", "cls.classes"])
def test_a_tables_labels_that_replace_a_field_keep_their_own_names(key):
    url = labelled("cls", **{key: PETS})
    with cs.edit(url) as writer:
        writer.join(table("size", SIZES))
        writer.drop_field("cls")
        writer.rename_field("size", "cls")
    assert cs.open(url).attrs == {"classes": SIZES}


def test_a_tables_names_follow_a_rename_before_the_commit():
    with cs.create(url := cs.MemoryStorage()) as writer:
        writer.extend(table("label", PETS))
        writer.rename_field("label", "pet")
        writer.extend(table("label", SIZES, "b"))
        with pytest.raises(cs.SchemaError, match="other class names"):
            writer.extend(table("pet", SIZES, "c"))
    assert names_in(url) == {"pet": PETS, "label": SIZES}


def test_a_copy_gives_no_label_another_name():
    both = cs.open(labelled("cls", "label", classes=PETS))
    cs.copy(both.select("label"), url := cs.MemoryStorage())
    assert names_in(url) == {"label": None}
    named = cs.open(labelled("label", classes=PETS))
    for attrs in ({}, {"label.classes": SIZES}):
        with pytest.raises(cs.SchemaError, match="attrs="):
            cs.copy([named, cs.open(labelled("label", key="b", **attrs))], cs.MemoryStorage())


@pytest.mark.parametrize(("field", "later"), [("cls", "label"), ("label", "cls"), ("cls", "cls")])
@pytest.mark.parametrize("job", [cs.copy, lambda view, url: cs.map(view, dict, url)])
def test_the_names_of_a_field_that_a_view_leaves_out_pass_to_no_later_label(job, field, later):
    source = cs.open(labelled(field, "size", classes=PETS, licence="CC0"))
    job(source.select("size"), url := cs.MemoryStorage())
    assert cs.open(url).attrs == {"licence": "CC0"}
    with cs.edit(url) as writer:
        writer.add_field(later, [0])
        writer.commit()
        assert names_in(url) == {"size": None, later: None}
        writer.attrs["classes"] = SIZES
    assert names_in(url) == {"size": None, later: SIZES}


def test_names_that_a_view_leaves_out_neither_clash_with_others_nor_hide_them():
    unlabelled = cs.open(labelled("cls", "size", classes=PETS)).select("size")
    sized = cs.open(labelled("cls", key="b", classes=SIZES))
    joined, extended, given = (cs.MemoryStorage() for _ in range(3))
    cs.copy([unlabelled, sized], joined)
    cs.copy(sized, extended)
    cs.copy(unlabelled, extended, append=True)
    cs.map(unlabelled, lambda sample: {"cls": sample["size"]}, given, attrs={"classes": SIZES})
    assert [cs.open(url).attrs for url in (joined, extended, given)] == [{"classes": SIZES}] * 3

    cs.copy(cs.open(labelled("cls", "label", classes=PETS)).select("label"), url := cs.MemoryStorage())
    with cs.edit(url) as writer:
        writer.add_field("cls", [0])
        writer.attrs["classes"] = SIZES
    assert names_in(url) == {"label": None, "cls": SIZES}


@pytest.mark.parametrize("keys", [("classes", "label.classes"), ("label.classes", "classes")])
@pytest.mark.parametrize("append", [False, True])
def test_a_copy_keeps_names_that_come_under_two_keys_under_the_first(keys, append):
    first, second = (labelled("label", key=key, **{key: PETS}) for key in keys)
    url = first if append else cs.MemoryStorage()
    cs.copy(list(map(cs.open, [second] if append else [first, second])), url, append=append)
    assert cs.open(url).attrs == {keys[0]: PETS}
    with cs.edit(url) as writer:
        writer.add_field("cls", [0, 1])
    assert names_in(url) == {"label": PETS, "cls": None}


@pytest.mark.parametrize("given", [None, "classes", "label.classes"])
@pytest.mark.parametrize("keys", [("classes", "label.classes"), ("label.classes", "classes")])
def test_names_under_either_key_give_way_to_more_of_them_and_to_those_given(keys, given):
    more = [*PETS, "fox"]
    sources = [labelled("label", key=key, **{key: own}) for key, own in zip(keys, (PETS, more), strict=True)]
    attrs = {given: SIZES} if given else None
    cs.copy(list(map(cs.open, sources)), url := cs.MemoryStorage(), attrs=attrs)
    assert cs.open(url).attrs == (attrs or {keys[0]: more})


def test_an_appended_cls_keeps_names_that_equal_those_of_label():
    url, source = labelled("label", classes=PETS), cs.open(labelled("cls", key="b", classes=PETS))
    for _ in range(2):
        cs.copy(source, url, append=True)
        assert names_in(url) == {"label": PETS, "cls": PETS}


def test_names_given_for_a_cls_that_a_map_appends_leave_label_its_own():
    url, source = labelled("label", **{"label.classes": PETS}), labelled("label", key="b", classes=PETS)
    cs.map(cs.open(source), lambda sample: sample | {"cls": 0}, url, append=True, attrs={"classes": SIZES})
    assert names_in(url) == {"label": PETS, "cls": SIZES}


def test_labels_inside_a_struct_keep_their_names_by_the_same_rules():
    def nested(names, key):
        features = {"box": {"kind": {"_type": "ClassLabel", "names": names}}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        return pa.table({"__key__": [key], "box": [{"kind": 0}]}, metadata=metadata)

    with cs.create(url := cs.MemoryStorage()) as writer:
        writer.extend(nested(PETS, "a"))
        writer.commit()
        with pytest.raises(cs.SchemaError, match="other class names"):
            writer.extend(nested(SIZES, "b"))
        writer.rename_field("box", "old")
        writer.join(nested(SIZES, "a"))
    assert cs.open(url).attrs == {"old.kind.classes": PETS, "box.kind.classes": SIZES}
    unnamed = build(cs.MemoryStorage(), [{"__key__": "b", "box": {"kind": 1}}])
    with pytest.raises(cs.SchemaError, match=r"box\.kind\.classes"):
        cs.copy([cs.open(url), unnamed], cs.MemoryStorage())


def test_a_table_names_a_field_that_takes_the_place_of_one_with_the_same_names():
    url = labelled("size", **{"size.classes": SIZES})
    with cs.edit(url) as writer:
        writer.rename_field("size", "old")
        writer.join(table("size", SIZES))
    assert names_in(url) == {"old": SIZES, "size": SIZES}


@pytest.mark.parametrize(
    ("key", "meanwhile"),
    [
        ("classes", lambda other: other.update("a", {"cls": 0})),
        ("classes", lambda other: other.attrs.update({"label.classes": SIZES})),
        ("label.classes", lambda other: other.attrs.update(classes=SIZES)),
        ("size.classes", lambda other: other.rename_field("size", "weight")),
    ],
    ids=["cls appears", "own key", "bare key", "renamed"],
)
def test_names_that_another_writer_would_misplace_conflict(key, meanwhile):
    url = labelled("label", "size")
    writer = cs.edit(url)
    writer.attrs[key] = PETS
    with cs.edit(url) as other:
        meanwhile(other)
    with pytest.raises(cs.ConflictError, match="class names"):
        writer.close()


def test_two_writers_may_each_name_a_field_of_their_own():
    url = labelled("size")
    with cs.edit(url) as writer:
        writer.extend(table("label", PETS, "b"))
        with cs.edit(url) as other:
            other.extend(table("cls", SIZES, "c"))
    assert names_in(url) == {"size": None, "label": PETS, "cls": SIZES}


def test_two_writers_may_not_give_a_new_field_different_names():
    url = labelled("size")
    writer = cs.edit(url)
    writer.extend(table("label", PETS, "b"))
    writer.update("a", {"cls": 0})
    with cs.edit(url) as other:
        other.extend(table("label", SIZES, "c"))
    with pytest.raises(cs.ConflictError):
        writer.close()


def copy_around(monkeypatch, source, url, meanwhile):
    """Append to `url`, while another writer commits."""
    finish = Runner.finish

    def finish_later(*arguments, **options):
        with cs.edit(url) as other:
            meanwhile(other)
        return finish(*arguments, **options)

    monkeypatch.setattr(Runner, "finish", finish_later)
    cs.copy(cs.open(source), url, append=True)


def test_a_copy_leaves_another_writers_names_with_their_field(monkeypatch):
    url = labelled("label")
    copy_around(monkeypatch, labelled("label", key="b"), url, lambda other: other.join(table("cls", PETS)))
    assert names_in(url) == {"label": None, "cls": PETS}

    def name_cls(other):
        other.update("a", {"cls": 0})
        other.attrs["classes"] = PETS

    monkeypatch.undo()
    copy_around(monkeypatch, labelled("label", key="b"), url := labelled("label"), name_cls)
    assert names_in(url) == {"label": None, "cls": PETS}


def test_a_copy_conflicts_if_its_labels_are_renamed_under_another_key(monkeypatch):
    source = labelled("label", key="b", classes=PETS)
    url = labelled("label", **{"label.classes": PETS})
    with pytest.raises(cs.ConflictError):
        copy_around(monkeypatch, source, url, lambda other: other.attrs.update({"label.classes": SIZES}))


def test_the_names_of_class_folders_pass_to_no_label_of_a_table(tmp_path):
    for name in ("train/cat/1.jpg", "train/dog/2.jpg", "test/3.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_bytes(b"image")
    (tmp_path / "test/metadata.csv").write_text("file_name,label\n3.jpg,1\n")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cs.import_folder(tmp_path, url := cs.MemoryStorage(), layout="splits/classes")
    assert cs.open(url, split="train").attrs == {"classes": PETS}
    assert cs.open(url, split="test").attrs == {"cls.classes": PETS}
