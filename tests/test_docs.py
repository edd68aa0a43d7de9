"""The manual's examples run, and its links lead somewhere."""

import io
import json
import os
import re
import subprocess
import sys

import pytest
from PIL import Image

import chunkstore as cs
from tests.support import ROOT, write_tar

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```(python|yaml|sh)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def examples(page):
    return [(kind, code) for kind, code in BLOCK.findall(page.read_text()) if not code.startswith("tools/")]


def members(number):
    Image.new("RGB", (16, 16), (number % 256, 0, 0)).save(image := io.BytesIO(), "JPEG")
    values = {"cls": b"%d" % (number % 10), "jpg": image.getvalue(), "txt": b"a caption"}
    values["json"] = json.dumps({"uid": f"u{number}", "width": number}).encode()
    return [(f"{number:06d}.{field}", value) for field, value in values.items()]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name == "tutorial.md" else [])
        for page in filter(examples, PAGES)
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    for shard in range(4):
        content = [member for number in range(100 * shard, 100 * shard + 100) for member in members(number)]
        write_tar(tmp_path / f"shards/train-{shard:06d}.tar", content)
    if page.name == "README.md":
        subprocess.run([sys.executable, "-m", "chunkstore", "demo", "--folder", "try"], check=True)
    scope = {}
    for kind, code in examples(page):
        if kind == "python":
            exec(compile(code, str(page), "exec"), scope)
        elif kind == "sh":
            subprocess.run(["sh", "-ec", code], check=True)
        else:
            (tmp_path / "train.ds.yml").write_text(code)
            assert len(next(iter(cs.Loader(cs.load_mix("train.ds.yml"), 8)))) == 8
    made = [folder.parent for folder in tmp_path.glob("*/versions")]
    assert made
    assert all(cs.verify(folder).ok for folder in made)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_reference_is_current():
    reference = pytest.importorskip("tools.reference")
    assert reference.PAGE.read_text("utf-8") == reference.render(), "run: python -m tools.reference"
