"""NumPy gives the verdicts that DuckDB gives, on every comparison that it takes."""

import random
from contextlib import closing

import numpy as np
import pyarrow as pa
import pytest

import chunkstore as cs
from chunkstore.tables import syntax
from chunkstore.tables.engine import Engine
from chunkstore.tables.thresholds import thresholds_of
from tests.support import build

DTYPES = ["int8", "uint8", "int32", "int64", "uint64", "float32", "float64"]
WHOLE = [
    0,
    -1,
    1,
    127,
    128,
    255,
    999_999,
    2**24 + 1,
    2**31,
    10**15 - 1,
    2**53 + 1,
    2**63 - 1,
    -(2**63),
    2**64 - 1,
]
SIGNS = ["=", "!=", "<", "<=", ">", ">="]


def any_constant(rng):
    """Its SQL, or a parameter's value."""
    digits = "".join(rng.choices("0123456789", k=rng.choice([1, 2, 3, 6, 7, 9, 15, 17])))
    point = rng.randrange(len(digits))
    fraction = f"{rng.choice(['', '-'])}{digits[:point]}.{digits[point:]}"
    whole = rng.choice(WHOLE)
    return rng.choice([fraction, fraction, f"{fraction}e1", float(fraction), whole, str(whole), int(digits)])


def values_near(constants, dtype):
    if dtype.startswith("float"):
        nearest = np.array([float(own) for own in constants], dtype)
        values = np.concatenate(
            [nearest, np.nextafter(nearest, np.inf), np.nextafter(nearest, -np.inf)]
        ).tolist()
        values += [np.inf, -np.inf, -0.0]
    else:
        bounds = np.iinfo(dtype)
        wholes = [int(own) if str(own).lstrip("-").isdigit() else int(float(own)) for own in constants]
        values = [min(max(own + step, bounds.min), bounds.max) for own in wholes for step in (-1, 0, 1)]
    return pa.array([*values, None], dtype)


@pytest.mark.parametrize("rounds", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_comparisons_at_the_edges_of_each_type(rounds):
    rng = random.Random(rounds)
    taken = 0
    with closing(Engine()) as engine:
        for _ in range(rounds):
            constants = [any_constant(rng) for _ in range(rng.randint(1, 2))]
            parameters = [own for own in constants if not isinstance(own, str)]
            texts = [own if isinstance(own, str) else "?" for own in constants]
            condition = rng.choice([" AND ", " OR "]).join(f"x {rng.choice(SIGNS)} {own}" for own in texts)
            if len(texts) == 2 and rng.random() < 0.4:
                condition = "x BETWEEN {} AND {}".format(*texts)
            sql = f"SELECT i FROM samples WHERE {condition}"
            thresholds = thresholds_of(syntax.parse(engine, sql, "condition")["where_clause"], parameters)
            for dtype in DTYPES if thresholds else ():
                values = values_near(constants, dtype)
                table = pa.table({"x": values, "i": range(len(values))})
                verdicts = thresholds.verdicts(table)
                if verdicts is not None:
                    taken += 1
                    expected = sorted(engine.run(sql, parameters, table)[0].to_pylist())
                    assert verdicts.nonzero()[0].tolist() == expected, (condition, parameters, dtype)
    assert taken > rounds / 2


def test_what_it_does_not_take_is_still_judged_or_refused():
    ds = build(cs.MemoryStorage(), [{"x": 1.5, "flag": True}, {"x": float("nan")}, {"flag": False}])
    for condition in ("x != 1", "X > 1", "NOT x < 1", "1 < x", "x > '1'", "flag = 1", "x > 1 OR x > NULL"):
        assert list(ds.where(condition).keys()) == list(ds[:1].keys())
    for arguments in (["x > ?"], ["x > 1", 1], ["x > $2", 1], ["x > $low", 1], ["x > 1 AND y > 1"]):
        with pytest.raises(cs.ChunkstoreError):
            ds.where(*arguments)
