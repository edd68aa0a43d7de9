"""Packed rows, against a plain loop that makes the same."""

import json
import pickle
import subprocess
import sys
from itertools import chain

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import chunkstore as cs
from chunkstore.codecs.npy import encode_npy
from chunkstore.loading import layouts, tokens
from tests.loading.launching import local_environment
from tests.support import ROOT, Watched, build

FORMS = {
    "array": lambda t: np.array(t, "u2"),
    "list": list,
    "ids.npy": lambda t: encode_npy(np.array(t, "i4")),
}


def corpus(lengths, form="array", store=None):
    documents = [[100 * n + at + 1 for at in range(length)] for n, length in enumerate(lengths)]
    samples = [
        {
            "__key__": str(n),
            form: FORMS[form](own),
            "labels": np.array([-100 if t % 3 else t for t in own], "i4"),
        }
        for n, own in enumerate(documents)
    ]
    return build(store or cs.MemoryStorage(), samples), documents


def plain_row(pieces, length, labelled):
    padding = length - sum(map(len, pieces))

    def label(token):
        return -100 if labelled and token % 3 and token != 70_000 else token

    return {
        "input_ids": [*chain(*pieces), *[-1] * padding],
        "labels": [
            *(label(t) if at else -100 for piece in pieces for at, t in enumerate(piece)),
            *[-100] * padding,
        ],
        "position_ids": [*(at for piece in pieces for at in range(len(piece))), *range(padding)],
    }


def cut(documents, length):
    rows, room = [], 0
    for document in documents:
        while document:
            if not room:
                rows.append([])
                room = length
            rows[-1].append(document[:room])
            document, room = document[room:], room - len(document[:room])
    return rows


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=20),
    st.integers(1, 40),
    st.sampled_from(list(FORMS)),
    st.tuples(st.booleans(), st.booleans(), st.booleans()),
    st.none() | st.integers(0, 3),
)
def test_rows_are_those_of_a_plain_loop(lengths, length, form, flags, seed):
    whole, ends, labelled = flags
    ds, documents = corpus(lengths, form)
    documents = [document + [70_000] * ends for document in documents]
    length = max(length, max(lengths) + 1) if whole else length
    options = {"labels": "labels" if labelled else None, "end_id": 70_000 if ends else None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_SLICED_FROM", 20)
        patch.setattr(layouts, "_MAX_SHUFFLED", 6)
        rows = cs.pack(ds, form, length, whole=whole, pad_id=-1, seed=seed, **options)
        found = [{name: row[name].tolist() for name in row if name != "__key__"} for row in rows]
    keys = [list(map(int, rows.keys_of(row))) for row in range(len(rows))]
    order = list(dict.fromkeys(chain(*keys)))
    assert sorted(order) == [n for n, document in enumerate(documents) if document]
    assert whole or seed is not None or order == sorted(order)
    pieces = (
        [[documents[n] for n in own] for own in keys] if whole else cut([documents[n] for n in order], length)
    )
    assert found == [plain_row(own, length, labelled) for own in pieces]
    assert sum(map(len, chain(*pieces))) == sum(map(len, documents))
    for row in range(-len(rows), 0):
        assert rows[row]["input_ids"].dtype == rows[row]["position_ids"].dtype == np.int64
        assert rows[row]["labels"].tolist() == found[row]["labels"]


def test_the_layouts_are_pinned():
    ds, _ = corpus([1 + n * 7 % 10 for n in range(12)])
    rows = [cs.pack(ds, "array", 16, whole=whole, seed=1) for whole in (False, True)]
    assert [[own.keys_of(row) for row in (0, 1)] for own in rows] == [
        [["9", "3", "11", "5"], ["5", "6", "2", "10", "4"]],
        [["7", "5"], ["11", "1"]],
    ]


def test_best_fit_fills_the_rows():
    lengths = np.random.default_rng(0).lognormal(6, 0.9, 20_000).clip(1, 2048).astype("u4")
    layout = layouts.Fitted(lengths, 2048, None)
    spans = layout.spans(np.arange(len(layout)))
    assert sorted(spans.documents) == list(range(20_000))
    assert np.array_equal(spans.stops, lengths[spans.documents])
    assert np.bincount(spans.owners, spans.stops).max() <= 2048
    assert lengths.sum() > 0.995 * 2048 * len(layout)


def test_packing_reads_no_token_and_a_row_only_its_piece_of_a_long_document():
    build(
        store := Watched(remote=True), [{"ids": np.arange(1_000_000, dtype="u4")}, {"ids": np.ones(3, "u4")}]
    )
    store.bytes_read = 0
    rows = cs.pack(cs.open(store, cache_dir=None), "ids", 100)
    assert store.bytes_read < 20_000
    assert rows[5000]["input_ids"].tolist() == list(range(500_000, 500_100))
    assert store.bytes_read < 600_000


def test_rows_go_in_a_mix_file_a_pickle_and_blocks_from_a_remote_store(tmp_path):
    ds, _ = corpus([5, 9, 2, 30] * 10, store=tmp_path / "text")
    rows = pickle.loads(pickle.dumps(cs.pack(ds, "array", 8, end_id=0, seed=2)))
    text = "datasets: [{name: a, url: text, pack: {tokens: array, length: 8, end_id: 0, seed: 2}}]"
    (tmp_path / "mix.yml").write_text(text)
    wanted = [row["input_ids"].tolist() for row in rows]
    assert [row["input_ids"].tolist() for row in cs.load_mix(tmp_path / "mix.yml").decode()] == wanted
    remote, _ = corpus([5, 9, 2, 30] * 10, store=Watched(remote=True))
    loader = cs.Loader(cs.pack(remote, "array", 8, end_id=0, seed=2), 4, shuffle="blocks")
    assert sorted(row["input_ids"].tolist() for row in chain(*loader)) == sorted(wanted)
    for wrong, words in {"tokens: array, ": "needs 'tokens'", "pack: {": "'pack' must be"}.items():
        (tmp_path / "mix.yml").write_text(text.replace(wrong, "pack: 5, x: {" if "{" in wrong else ""))
        with pytest.raises(cs.UsageError, match=words):
            cs.load_mix(tmp_path / "mix.yml")


@pytest.mark.parametrize(
    ("values", "options", "words"),
    [
        ([np.ones(2), np.ones(2)], {}, r"sample 'a' has float64\[2\]"),
        ([np.ones((2, 2), int)] * 2, {}, r"sample 'a' has int64\[2, 2\]"),
        ([np.ones(2, int), None], {}, "sample 'b' has no value"),
        ([[1], [1, 2.5]], {}, r"sample 'b' has \[1, 2.5\]"),
        ([[1], [1 << 63]], {}, "fit int64, but sample 'b'"),
        ([np.array([n], "u8") for n in (1, 1 << 63)], {}, "fit int64, but sample 'b'"),
        (["one", "two"], {}, "sample 'a' has 'one'"),
        ([[1], [1, 2, 3, 4]], {"whole": True, "end_id": 0}, "'b' takes 5 tokens"),
        ([[1], [1, 2]], {"labels": "labels"}, "'b' has 2 tokens but 1 labels"),
        ([[1], [1]], {"end_id": 1.5}, "end_id must be a whole number"),
    ],
)
def test_what_is_no_document_is_named(values, options, words):
    samples = [{"__key__": key, "ids": value, "labels": [1]} for key, value in zip("ab", values, strict=True)]
    with pytest.raises(cs.UsageError, match=words):
        list(cs.pack(build(cs.MemoryStorage(), samples), "ids", 4, **options))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_real_model_has_the_loss_of_the_documents_run_alone(whole, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    import torch
    import transformers

    from chunkstore.torch import DataLoader, collate_packed

    ds, documents = corpus([5, 9, 2, 12, 7])
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=500, initializer_range=0.5, **sizes)
    )
    (batch,) = DataLoader(cs.pack(ds, "array", 16, whole=whole, end_id=0), 9, collate_fn=collate_packed)
    documents = [[*document, 0] for document in documents]
    pieces = [torch.tensor([own]) for own in (documents if whole else chain(*cut(documents, 16))) if own[1:]]
    losses = [model(input_ids=piece, labels=piece).loss * (piece.shape[1] - 1) for piece in pieces]
    alone = sum(losses) / sum(piece.shape[1] - 1 for piece in pieces)
    torch.testing.assert_close(model(**batch).loss, alone)
    assert abs(model(input_ids=batch["input_ids"], labels=batch["labels"]).loss - alone) > 0.01
    assert batch["cu_seq_lens_q"].dtype == torch.int32
    assert (batch["cu_seq_lens_k"][-1], batch["max_length_k"]) == (48, 13)


@pytest.mark.slow
def test_the_example_trains_a_language_model_and_goes_on_with_new_files(tmp_path):
    def train(name, epochs):
        lines = (
            json.dumps({"text": f"{name[0]}: {n} and one make {n + 1}. " * (1 + n % 5)}) for n in range(80)
        )
        (tmp_path / name).write_text("\n".join(lines))
        command = [sys.executable, ROOT / "examples/language_model.py", "*.jsonl", "data", "model.pt", epochs]
        printed = subprocess.check_output(command, cwd=tmp_path, env=local_environment(), text=True)
        return [(int(words[1]), float(words[3])) for words in map(str.split, printed.splitlines())]

    first, second = train("a.jsonl", "--epochs=2"), train("b.jsonl", "--epochs=2")
    assert second[-1][1] < first[-1][1] < 0.5 * first[0][1]
    assert [epoch for epoch, _ in second] == [1] * (len(first) // 2)
