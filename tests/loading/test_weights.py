"""`weights` and `balance_by`."""

from collections import Counter
from itertools import chain, islice

import numpy as np
import pandas as pd
import pytest

import chunkstore as cs
from tests.support import build

WEIGHTS = [0, 0.1, 0.5, 1, 1, 2.4, 5, 0, 3, 7]
SAMPLES = [
    {"__key__": f"k{n}", "n": n, "w": float(w), "json": {"tag": "aaaaaaabbc"[n]}}
    for n, w in enumerate(WEIGHTS)
]
DS = build(cs.MemoryStorage(), SAMPLES)


def counts(loader):
    return np.bincount([sample["n"] for sample in chain(*loader)], minlength=10)


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_count_is_the_share_rounded_and_right_on_average(shuffle):
    loader = cs.Loader(DS, 7, weights="w", shuffle=shuffle, epoch_size=30)
    epochs = np.array([counts(loader) for _ in range(150)])
    shares = np.array(WEIGHTS) * 1.5
    assert ((epochs == np.floor(shares)) | (epochs == np.ceil(shares))).all()
    assert set(epochs.sum(axis=1)) == {30}
    assert np.abs(epochs.mean(axis=0) - shares).max() < 0.15


def test_weights_resume_and_tell_their_steps():
    by_id = pd.Series(WEIGHTS, [f"k{n}" for n in range(10)]).sort_values()
    whole = [[sample["__key__"] for sample in batch] for batch in cs.Loader(DS, 2, weights="w", shuffle=True)]
    list(islice(loader := cs.Loader(DS, 2, weights=by_id, shuffle=True), 2))
    (resumed := cs.Loader(DS, 2, weights=WEIGHTS, shuffle=True)).load_state_dict(loader.state_dict())
    assert [resumed.keys_at(step) for step in range(5)] == whole
    assert resumed.steps_of("k9") == [step for step, keys in enumerate(whole) if "k9" in keys]
    assert [[sample["__key__"] for sample in batch] for batch in resumed] == whole[2:]
    assert whole[0] == ["k9", "k6"]
    (changed := cs.Loader(DS[2:], 2, weights="w", shuffle=True, allow_changes=True)).load_state_dict(
        resumed.state_dict()
    )
    assert (changed.epoch, counts(changed).sum()) == (1, 8)


def test_each_value_gets_the_same_share():
    assert counts(cs.Loader(DS, 5, balance_by="json.tag", epoch_size=42)).tolist() == [2] * 7 + [7, 7, 14]
    for epoch in [counts(loader) for loader in [cs.Loader(DS, balance_by="json.tag", epoch_size=9)] * 20]:
        assert np.add.reduceat(epoch, [0, 7, 9]).tolist() == [3, 3, 3]
    both = counts(cs.Loader(DS, 5, balance_by="json.tag", weights="w", epoch_size=300))
    assert both.tolist() == [0, 1, 5, 10, 10, 24, 50, 0, 100, 100]


def test_a_mix_keeps_its_shares():
    mixed = cs.mix({"a": DS[:5], "b": DS[5:]}, [3, 1], epoch_size=40)
    assert Counter(s["__source__"] for s in chain(*cs.Loader(mixed, 8, weights="w"))) == {"a": 30, "b": 10}
    assert counts(cs.Loader(cs.mix([DS[:5], DS[5:]], epoch_size=200), weights="w")).tolist() == [
        round(10 * weight) for weight in WEIGHTS
    ]


def test_a_sample_of_weight_0_replaces_none():
    def fussy(sample):
        return {"n": 1 // (sample["n"] != 9) * sample["n"]}

    loader = cs.Loader(DS, 5, weights="w", transform=fussy, on_error="replace", epoch_size=40)
    assert counts(loader)[[0, 7, 9]].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1] * 9 + [-1]}, "sample 'k9' it is -1"),
        ({"weights": [1, np.nan] * 5}, "sample 'k1' it is nan"),
        ({"weights": "json.tag"}, "sample 'k0' it is 'a'"),
        ({"weights": [0] * 10}, "every sample is 0"),
        ({"balance_by": "json.tga"}, "missing in every sample"),
    ],
)
def test_a_wrong_weight_is_named(options, words):
    with pytest.raises(cs.UsageError, match=words):
        cs.Loader(DS, **options)


def test_a_state_of_other_labels_is_refused_though_the_shares_are_the_same():
    next(iter(loader := cs.Loader(DS, 2, balance_by=[0, 1] * 5, epoch_size=7)))
    with pytest.raises(cs.UsageError, match="weights is"):
        cs.Loader(DS, 2, balance_by=[0] * 5 + [1] * 5, epoch_size=7).load_state_dict(loader.state_dict())
