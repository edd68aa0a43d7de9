"""States that the first release saved. Each line of the fixture has a checksum of the rest of its epoch."""

import json
import shutil
import zlib
from itertools import chain, islice

import numpy as np
import pytest

import chunkstore as cs
from tests.support import NOW, ROOT

FOLDER = ROOT / "tests/fixtures/states-format-1"
CASES = list(map(json.loads, (FOLDER / "states.jsonl").read_text().splitlines()))
DATA = {
    "whole": lambda ds: ds,
    "slice": lambda ds: ds[5:50:2],
    "subset": lambda ds: ds.subset([9, 4, 30, 31, 7, 50, 2, 11]),
    "mix": lambda ds: cs.mix({"a": ds[:10], "b": ds[10:]}, [1, 1]),
    "turns": lambda ds: cs.mix([ds[:10], ds[10:]]),
    "file": lambda ds: cs.load_mix(f"{ds.url}/../mix.yml"),
}


def loaded(case, url=FOLDER / "data", state=None, **options):
    loader = cs.Loader(DATA[case["data"]](cs.open(url)), **case["options"], **options)
    loader.load_state_dict(state or case["state"])
    return loader


def batches(loader, steps=None):
    return [[int(sample["n"]) for sample in batch] for batch in islice(loader, steps)]


@pytest.fixture
def url(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "copy") / "data"


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['data']}-{len(case['options'])}")
def test_its_epoch_is_finished_in_the_old_order_through_another_resume_and_a_new_field(case, url):
    cs.derive(cs.open(url), lambda samples: [1] * len(samples), into="new")
    rest = batches(loader := loaded(case), 1)
    rest += batches(loader := loaded(case, url, loader.state_dict()))
    assert (len(rest), zlib.crc32(json.dumps(rest).encode())) == (case["steps"], case["crc32"])
    assert batches(loaded(case, url), 1) == rest[:1]
    fresh = cs.Loader(loader.dataset, **case["options"])
    fresh.set_epoch(2)
    assert batches(loader, 2) == batches(fresh, 2)


def test_changes_are_allowed_while_its_version_is_there(url):
    plain, mixed = CASES[1], CASES[9]
    rest = list(chain(*batches(loaded(plain))))
    with cs.edit(url) as writer:
        writer.delete(f"k{rest[0]}")
        writer.append({"n": np.uint8(200)})
    assert sorted(chain(*batches(loaded(plain, url, allow_changes=True)))) == sorted([*rest[1:], 200])
    with pytest.raises(cs.UsageError, match=r"only between epochs.*version=2"):
        loaded(mixed, url, allow_changes=True)
    assert batches(loaded(mixed, url, mixed["state"] | {"position": 0}, allow_changes=True))
    cs.gc(url, older_than=NOW)
    with pytest.raises(cs.UsageError, match="version 2, which is gone"):
        loaded(plain, url, allow_changes=True)


def test_one_of_batches_by_cost_is_refused_once_the_costs_are_edited(url):
    case = next(case for case in CASES if "cost" in case["options"])
    field = case["options"]["cost"]
    with cs.edit(url) as writer:
        writer.update(0, {field: cs.open(url)[9][field]})
    with pytest.raises(cs.UsageError, match="only by the old values"):
        loaded(case, url)


def test_one_of_an_unknown_step_must_be_told_its_epoch():
    loader = loaded(CASES[1], state=CASES[1]["state"] | {"position": 58, "inexact": True})
    with pytest.raises(cs.UsageError, match="set_epoch"):
        iter(loader)
    loader.set_epoch(2)
    assert len(batches(loader)) == 20


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_one_that_torch_distributed_checkpoint_saved_loads_by_the_recipe(tmp_path):
    import torch
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp.save({str(n): case["state"] for n, case in enumerate(CASES)}, checkpoint_id=tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    states = torch.load(tmp_path / "whole.pt")
    for number, case in enumerate(CASES):
        rest = batches(loaded(case, state=states[str(number)]))
        assert zlib.crc32(json.dumps(rest).encode()) == case["crc32"]
    # Loaded directly, it would keep only the keys that today's states have too.
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    with pytest.raises(cs.UsageError, match="dcp_to_torch_save"):
        dcp.load({"1": loaded(CASES[1])}, checkpoint_id=tmp_path / "saved", planner=partial)
