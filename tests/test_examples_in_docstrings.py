"""Each public function and class explains its arguments, and has an example that runs.

An example runs in a folder that has `shards/photos-00000{0,1}.tar` and the dataset `photos`, which was
imported from them: ten samples, `photo0` to `photo9`, with `jpg`, `cls`, `txt` and `json`.
The names `cs` and `np` are imported.
"""

import ast
import doctest
import inspect
import io
import re
import shutil
import textwrap

import numpy as np
import pytest
from PIL import Image

import chunkstore as cs
import chunkstore.torch

PUBLIC = {name: getattr(cs, name) for name in cs.__all__}
PUBLIC |= {f"torch.{name}": getattr(chunkstore.torch, name) for name in chunkstore.torch.__all__}
MADE_BY_CHUNKSTORE = (cs.Dataset, cs.FieldReader, cs.Writer, cs.Mix)


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    with cs.ShardWriter(str(folder / "shards/photos-%06d.tar"), max_count=5) as shards:
        for number in range(10):
            picture = io.BytesIO()
            Image.new("RGB", (64, 48), (25 * number, 0, 0)).save(picture, "JPEG")
            sample = {"jpg": picture.getvalue(), "cls": number % 3, "txt": f"photo number {number}"}
            shards.write({"__key__": f"photo{number}", **sample, "json": {"width": 64, "score": number / 10}})
    cs.import_tars(str(folder / "shards/photos-{000000..000001}.tar"), folder / "photos")
    return folder


def written(thing):
    """A dataclass or a named tuple makes up a `__doc__` of its own, so look at what was written."""
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(thing))).body[0]) or ""


def unexplained(function, text):
    """An argument heads a line of `Args:`, alone or with others, or stands in a sentence as code."""
    named = re.findall(r"`\*?(\w+)[`=(]", text)
    for heads in re.findall(r"^ +([\w*, ]+):", text, re.MULTILINE):
        named += re.findall(r"\w+", heads)
    return [name for name in inspect.signature(function).parameters if name not in ("self", *named)]


@pytest.mark.parametrize("name", PUBLIC)
def test_every_argument_is_explained(name):
    thing = PUBLIC[name]
    if inspect.isfunction(thing):
        assert unexplained(thing, written(thing)) == []
        return
    methods = {name: own for name, own in vars(thing).items() if inspect.isfunction(own)}
    if "def __init__" in inspect.getsource(thing) and thing not in MADE_BY_CHUNKSTORE:
        assert unexplained(thing.__init__, written(thing) + "\n" + (thing.__init__.__doc__ or "")) == []
    found = {
        name: unexplained(method, inspect.getdoc(getattr(thing, name)) or "")
        for name, method in methods.items()
        if not name.startswith("_")
    }
    assert {name: missing for name, missing in found.items() if missing} == {}


@pytest.mark.parametrize("name", PUBLIC)
def test_it_has_an_example_that_runs(name, prepared, tmp_path, monkeypatch):
    thing = PUBLIC[name]
    assert ">>>" in written(thing)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(thing, name, globs={"cs": cs, "np": np}):
        if test.examples:
            monkeypatch.chdir(shutil.copytree(prepared, tmp_path / test.name))
            runner.run(test)
    assert runner.tries and not runner.failures
