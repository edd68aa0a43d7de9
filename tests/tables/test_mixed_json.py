"""What a condition means for a sample does not depend on what the other samples hold."""

import json
import random

import pytest

import chunkstore as cs
from chunkstore.api.dataset import selection_of
from chunkstore.tables import sql, streams
from tests.support import build

SCALARS = [None, True, False, 0, 1, 7, 0.5, 1.0, 7.5, "", "en", "EN", "de", "7", "true"]
NESTED = [[], ["en"], ["de", "en", None], [7], [7, "en", 0.5], {}, {"w": 7}, {"w": "en", "h": 1}, [{"w": 7}]]


def documents(values):
    samples = [{"__key__": f"s{n}", "json": json.dumps(value).encode()} for n, value in enumerate(values)]
    return build(cs.MemoryStorage(), samples)


def keys(ds):
    return list(ds.keys())


def query(ds, statement):
    with sql.query(selection_of(ds), statement) as result:
        return result.read_all().to_pydict()


def number(value):
    return type(value) in (int, float)


def text(value):
    return type(value) is str


def items(value):
    return value if type(value) is list else []


def key(value, name):
    return value.get(name) if type(value) is dict else None


SAYS_ITS_KIND = {
    "json.x != 'en'": lambda x, y: text(x) and x != "en",
    "NOT (json.x = 'en')": lambda x, y: text(x) and x != "en",
    "json.x = '7'": lambda x, y: x == "7",
    "json.x NOT IN ('en', 'de')": lambda x, y: text(x) and x not in ("en", "de"),
    "json.x > 0": lambda x, y: number(x) and x > 0,
    "1 = json.x": lambda x, y: number(x) and x == 1,
    "json.x BETWEEN 0.25 AND 7": lambda x, y: number(x) and 0.25 <= x <= 7,
    "json.x": lambda x, y: x is True,
    "json.x IS NOT TRUE": lambda x, y: x is not True,
    "json.x = false": lambda x, y: x is False,
    "json.x IS NULL": lambda x, y: x is None,
    "json.x = 'en' OR json.x > 1": lambda x, y: x == "en" or (number(x) and x > 1),
    "coalesce(json.x, 0) < 1": lambda x, y: not number(x) or x < 1,
    "CASE json.x WHEN 7 THEN json.y ELSE 'de' END = 'en'": lambda x, y: x == 7 and y == "en",
    "json.x.w = 7": lambda x, y: key(x, "w") == 7,
    "json IS NOT NULL AND json.x.w != 'de'": lambda x, y: text(key(x, "w")),
    "json.x[-1].w = 7": lambda x, y: any(key(item, "w") == 7 for item in items(x)[-1:]),
    "list_contains(json.x, 'en')": lambda x, y: "en" in items(x),
    "7 = ANY(json.x)": lambda x, y: 7 in items(x),
    "list_has_any(json.x, ['de', 'fr'])": lambda x, y: "de" in items(x),
    "(json.x ->> '$') = '7'": lambda x, y: x in (7, "7"),
    "(json ->> 'x') = '1'": lambda x, y: type(x) is int and x == 1,
    "json_exists(json, '$.x.h')": lambda x, y: key(x, "h") is not None,
    "json.x::VARCHAR = 'en'": lambda x, y: x == "en",
}
GOES_BY_THE_VALUE = {
    "lower(json.x) = 'en'": lambda x, y: x in ("en", "EN"),
    "json.x.upper() = 'EN'": lambda x, y: x in ("en", "EN"),
    "json.x NOT LIKE 'e%'": lambda x, y: text(x) and not x.startswith("e"),
    "json.x * 2 > 1": lambda x, y: number(x) and x * 2 > 1,
    "json.x = 9007199254740993": lambda x, y: x == 2**53 + 1,
    "json.x < json.y": lambda x, y: (
        (type(x) is type(y) or (number(x) and number(y))) and x is not None and x < y
    ),
    "json.x = lower(json.y)": lambda x, y: text(y) and x == y.lower(),
    "len(json.x) = 1": lambda x, y: type(x) in (str, list) and len(x) == 1,
    "'en' IN json.x": lambda x, y: "en" in (x if text(x) else items(x)),
    "TRY_CAST(json.x AS DOUBLE) = 7": lambda x, y: x in (7, "7"),
}


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (*range(1, 12), 24))]
)
def test_where_agrees_with_plain_python_whatever_the_others_hold(seed, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr(streams, "_DECODED_BATCH_ROWS", rng.choice([100, 7]) if seed else 100)
    pool = rng.sample(SCALARS + NESTED, rng.choice([2, 3, 6])) if seed % 3 else SCALARS + NESTED
    values = [{"x": x, "y": rng.choice(SCALARS)} for x in pool + rng.choices(pool, k=4)]
    # No column of a query holds this number together with fractions.
    has_no_column = seed % 4 == 3
    values += [{"x": 2**53 + 1}, {"x": 2**53}] * has_no_column
    rng.shuffle(values)
    values += [{}, [1], {"x": {"w": 0}, "y": 0}]
    ds = documents(values)
    view = ds.subset(rng.sample(range(len(ds)), rng.randrange(1, len(ds)))) if seed % 2 else ds
    for condition, holds in (SAYS_ITS_KIND | GOES_BY_THE_VALUE).items():
        pairs = {
            name: (key(values[int(name[1:])], "x"), key(values[int(name[1:])], "y")) for name in keys(view)
        }
        expected = [name for name, pair in pairs.items() if holds(*pair)]
        assert keys(view.where(condition)) == expected, condition
        try:
            found = query(view, f"SELECT __key__ FROM samples WHERE {condition}")["__key__"]
        except cs.UsageError:
            assert has_no_column or condition in GOES_BY_THE_VALUE, condition
        else:
            assert sorted(found) == sorted(expected), condition


def test_a_key_that_only_the_view_lacks_is_null_beside_the_whole_object():
    view = documents([{"u": 1}, {"u": 1, "w": 5}])[:1]
    assert keys(view.where("json IS NOT NULL AND json.w IS NULL")) == ["s0"]
    assert query(view, "SELECT json, json.w FROM samples") == {"json": [{"u": 1}], "w": [None]}
    with pytest.raises(cs.UnknownKeyError, match="Did you mean"):
        query(view, "SELECT json, json.ww FROM samples")


def test_objects_in_lists_may_lack_a_key():
    ds = documents([{"boxes": boxes} for boxes in ([], [{"w": 7}], [{"h": 1}], [{}], [{"w": 7.5}], "none")])
    condition = "len(list_filter(json.boxes, lambda box: box.w > 5)) = 0"
    assert keys(ds.where(condition)) == ["s0", "s2", "s3"]
    assert keys(ds[2:3].where(condition)) == ["s2"]
    assert keys(ds.where("EXISTS (SELECT 1 FROM unnest(json.boxes) t(box) WHERE box.w > 5)")) == ["s1", "s4"]


def test_functions_of_two_lists_pass_over_samples_that_lack_them():
    ds = documents([{"a": [1, 0.5], "b": [2, 1]}, {}, {"a": "none", "b": [1]}])
    assert keys(ds.where("list_cosine_similarity(json.a, json.b) > 0.9")) == ["s0"]


def test_a_constant_keeps_its_value_in_a_condition_that_is_rewritten():
    numbers = [random.Random(seed).random() for seed in range(100)]
    ds = documents([{"x": value} for value in numbers])
    assert len(ds.where(" OR ".join(f"json.x = {value:.17e}" for value in numbers))) == 100


def test_json_in_a_string_is_read_by_the_functions_of_json():
    ds = documents([{"exif": '{"Make": "Canon"}'}, {"exif": {"Make": "Canon"}}, {"exif": "{no"}, {"exif": 1}])
    assert keys(ds.where("(json.exif ->> 'Make') = 'Canon'")) == ["s0", "s1"]


def test_a_query_shows_and_counts_mixed_values_under_the_names_that_it_gives():
    ds = documents([{"lang": "en"}, {"lang": "en"}, {"lang": False}, {"lang": "de"}])
    counts = query(ds, "SELECT json.lang, count(*) AS n FROM samples GROUP BY 1 ORDER BY 1")
    assert counts == {"lang": ['"de"', '"en"', "false"], "n": [1, 2, 1]}
    assert list(query(ds, "SELECT * FROM samples s WHERE s.json.lang = 'de'")) == ["__key__", "json"]
    assert list(query(ds, "SELECT json.lang = 'de' FROM samples")) == ["(\"json\".lang = 'de')"]
    grouped = "SELECT json.n::VARCHAR AS n FROM samples GROUP BY json.n"
    assert query(documents([{"n": 1}] * 2), grouped) == {"n": ["1"]}
    inner = "__key__ IN (SELECT __key__ FROM samples WHERE json.lang != 'en')"
    assert keys(ds.where(inner)) == ["s3"]


@pytest.mark.parametrize(
    "statement",
    [
        "SELECT max(json.lang) FROM samples",
        "SELECT __key__ FROM samples ORDER BY json.lang LIMIT 1",
        "SELECT json.lang AS l FROM samples WHERE l != 'en'",
        "SELECT * FROM (SELECT json.lang AS l FROM samples) WHERE l != 'en'",
        "SELECT * FROM (SELECT * FROM samples) t WHERE t.json.lang != 'en'",
        "WITH t AS (SELECT json FROM samples) SELECT * FROM t WHERE json.lang != 'en'",
        "SELECT * FROM samples WHERE struct_extract(json, 'lang') != 'en'",
    ],
)
def test_a_query_never_takes_json_text_for_what_it_spells(statement):
    with pytest.raises(cs.UsageError, match=r"No one type holds all the values of json\.lang"):
        query(documents([{"lang": "en"}, {"lang": False}]), statement)


@pytest.mark.parametrize(
    ("condition", "message"),
    [("json.day > DATE '2020-01-01'", "DATE"), ("list_sort(json.tags)[1] != 'a'", "several kinds")],
)
def test_a_use_that_can_mean_nothing_is_refused(condition, message):
    with pytest.raises(cs.UsageError, match=message):
        documents([{"day": "2021-01-01", "tags": ["a", 1]}]).where(condition)


def test_text_that_is_not_unicode_is_compared_exactly_and_never_shown_changed():
    ds = documents([{"t": "a\ud83d"}, {"t": "a\ud83e"}, {"t": "a\ufffd"}])
    assert keys(ds.where("json.t = ?", "a\ud83d")) == ["s0"]
    assert len(ds.where("json.t LIKE 'a_' AND (json ->> 't') LIKE 'a_'")) == 3
    assert query(ds, "SELECT count(DISTINCT json.t) AS n FROM samples") == {"n": [3]}
    with pytest.raises(cs.SchemaError, match="not valid Unicode"):
        query(ds, "SELECT json.t FROM samples")
