"""Every long job as a function of a folder, so that tests can kill it, share it out, or race it."""

import json

import numpy as np

import chunkstore as cs
from tests.support import exact, write_image_shards


def prepare(folder):
    """The inputs: shards, tables, images, and the dataset `source`, with edits that leave work to do."""
    paths, samples = write_image_shards(folder / "shards", 6, 10)
    for number, sample in enumerate(samples * 5):
        path = folder / "tree" / f"class{number % 3}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sample["jpg"])
    (folder / "tables").mkdir()
    for number in range(6):
        # Only one file shows that the scores are not all whole, so the others are written twice.
        rows = [{"text": f"row {n}", "score": 0.5 if (number, n) == (4, 7) else n} for n in range(10)]
        (folder / "tables" / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    cs.import_tars(paths, folder / "source")
    for start in range(0, 60, 12):
        with cs.edit(folder / "source") as writer:
            writer.update(f"{start + 1:06}", {"txt": b"better"})
            writer.delete(f"{start:06}")
    return folder


def reshape(sample):
    number = int(sample["__key__"])
    if number % 7 == 0:
        return None
    if number % 5 == 0:
        return [{"piece": np.arange(size)} for size in range(3)]
    return {**sample, "number": number}


def shout(samples):
    return [{"txt": sample["txt"] + b"!", "size": len(sample["txt"])} for sample in samples]


MAKERS = {
    "import_tars": lambda inputs, url, **options: cs.import_tars(inputs / "shards", url, **options),
    "import_folder": lambda inputs, url, **options: cs.import_folder(inputs / "tree", url, **options),
    "import_tables": lambda inputs, url, **options: cs.import_tables(inputs / "tables", url, **options),
    "copy": lambda inputs, url, **options: cs.copy(cs.open(inputs / "source")[::-1], url, **options),
    "map": lambda inputs, url, **options: cs.map(
        cs.open(inputs / "source"), reshape, url, job="a", **options
    ),
}
"""Those that make a dataset at `url`."""

CHANGERS = {
    "derive": lambda url, **options: cs.derive(
        cs.open(url), shout, into=["txt", "size"], overwrite=True, job="shout", batch_size=4, **options
    ),
    "compact": cs.compact,
}
"""Those that change a copy of `source` at `url`."""


def content_of(url):
    ds = cs.open(url)
    assert cs.verify(url).ok
    return exact(list(ds)), ds.attrs, list(ds.fields)
