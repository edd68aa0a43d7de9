"""`copy` of a dataset with splits, which takes a commit for each."""

import pytest

import chunkstore as cs
from chunkstore.cli import main
from tests.support import make_samples

SAMPLES = make_samples(6)
SPLITS = {"a": SAMPLES[:4], "b": SAMPLES[4:]}


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["copy", "data", "target", *arguments])
    return stop.value.code


@pytest.mark.parametrize("flags", [[], ["--append", "--on-duplicate", "keep"]])
def test_the_same_command_finishes_a_copy_that_stopped_between_splits(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    for name, samples in SPLITS.items():
        with cs.create("data", split=name) as writer:
            for sample in samples:
                writer.append(sample)
    copy = cs.copy

    def stop_at_b(*arguments, split, **options):
        if split == "b":
            raise KeyboardInterrupt
        return copy(*arguments, split=split, **options)

    with monkeypatch.context() as patch:
        patch.setattr(cs, "copy", stop_at_b)
        assert status_of(*flags) == 130
    assert status_of("--fields", "txt") == 1
    assert status_of(*flags) == 0
    assert {name: list(cs.open("target", split=name)) for name in SPLITS} == SPLITS
    assert status_of() == 0
    assert [cs.open("target", split=name).version for name in SPLITS] == [1, 1]
