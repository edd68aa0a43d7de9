"""Class names stay with their field, whichever fields come, go or are renamed."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import chunkstore as cs
from chunkstore.codecs.labels import class_names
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
