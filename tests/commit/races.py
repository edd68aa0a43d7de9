"""A small dataset, and edits of it that race each other."""

import chunkstore as cs

SAMPLES = [{"__key__": key, "n": n, "t": key} for n, key in enumerate("abcdef")]

ACTIONS = {
    "update a.n": lambda w: w.update("a", {"n": 10}),
    "remove a.n": lambda w: w.update("a", {"n": None}),
    "update a.t": lambda w: w.update("a", {"t": "new"}),
    "update b.n": lambda w: w.update(1, {"n": 11}),
    "delete a": lambda w: w.delete("a"),
    "delete a and c": lambda w: w.delete([0, 2]),
    "append x": lambda w: w.append({"__key__": "x", "n": 7}),
    "append x too": lambda w: w.extend({"__key__": ["z", "x"]}),
    "append y": lambda w: w.append({"__key__": "y"}),
    "int e": lambda w: w.update("e", {"new": 1}),
    "int f": lambda w: w.update("f", {"new": 2}),
    "str f": lambda w: w.update("f", {"new": "2"}),
    "add_field": lambda w: w.add_field("score", range(6)),
    "drop n": lambda w: w.drop_field("n"),
    "rename n": lambda w: w.rename_field("n", "new"),
    "rename n too": lambda w: w.rename_field("n", "m"),
    "attrs k=1": lambda w: w.attrs.update(k=1),
    "attrs k=2": lambda w: w.attrs.update(k=2),
    "attrs j": lambda w: w.attrs.update(j=1),
}


def race(store, first, second):
    with cs.edit(store) as loser:
        ACTIONS[second](loser)
        with cs.edit(store) as winner:
            ACTIONS[first](winner)
