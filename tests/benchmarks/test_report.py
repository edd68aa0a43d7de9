"""The benchmarks' figures and verdicts follow from their measurements."""

import pytest

from benchmarks import report
from benchmarks.results import OURS, Outcome, Results, Row, cost_row, rate_row

RATES = {OURS: [900, 2000, 3000], "bagz": [1000, 4000, 2500], "lmdb": [9000, 1000, 2000]}


def test_a_ratio_is_taken_round_by_round_against_the_peer_with_the_best_median():
    row = rate_row("reads", RATES, ["lmdb", "bagz"], must=0.7, aim=1.2)
    assert row.figures == [0.9, 0.5, 1.2]
    assert (row.figure, row.leader, row.verdict) == (0.9, "bagz", "must met")


@pytest.mark.parametrize(
    ("better", "must", "aim", "verdict"),
    [
        ("higher", 2, 3, "must met"),
        ("higher", 1, 2, "aim met"),
        ("higher", 2.1, 3, "MISSED"),
        ("lower", 2, 1, "must met"),
        ("lower", 3, 2, "aim met"),
        ("lower", 0, None, "MISSED"),
        ("lower", None, None, ""),
    ],
)
def test_the_verdict_is_on_the_median(better, must, aim, verdict):
    assert Row("work", "unit", [100, 2, 0], better, must, aim).verdict == verdict


def test_numbers_keep_three_digits_and_have_no_exponent():
    values = [0, 0.00001234, 0.5, 10, 99.96, 100, 1234567.8]
    assert list(map(report.number, values)) == ["0", "0.0000123", "0.5", "10", "100", "100", "1,234,568"]


ROWS = [
    rate_row("reads", RATES, ["bagz"], 1, 2),
    cost_row("take", "requests", {OURS: [5], "lance": [7], "a floor": [1]}, 6),
]


def test_the_scorecard_shows_saved_misses_and_failures_of_several_runs(tmp_path):
    results = Results(
        {"Hardware": "a box"}, {"a": Outcome(error="stale"), "b": Outcome(scale=0.1, error="no disk")}
    )
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    results.add(Results(cases={"a": Outcome(ROWS)}))
    assert results.cases["a"].failed

    lines = report.scorecard(results).splitlines()
    assert "| reads | 0.9 times the rate of bagz | 0.5 to 1.2 | ≥ 1 | ≥ 2 | **missed** |" in lines
    assert "| take | 5 requests |  | ≤ 6 |  | must met |" in lines
    assert [line for line in lines if "failed" in line] == ["**`b` failed:** no disk"]
    assert "**Not at full size:** some cases ran at scale 0.1." in lines


def test_the_scorecard_shows_what_each_contender_measured():
    lines = report.scorecard(Results(cases={"a": Outcome(ROWS)})).splitlines()
    assert "| reads | 2 | **2.5** | 2 |" in lines
    assert "| take | 5 | 7 | **1** |" in lines


def test_the_page_gets_the_headline_rows_and_keeps_its_other_sections(tmp_path):
    page = tmp_path / "page.md"
    sections = [f"{report.start_marker(name)}\nold {name}\n{report.END}\n" for name in ("cold", "s3")]
    page.write_text(f"Before\n{''.join(sections)}After\n")
    rows = [rate_row("cold `take` of 256, images", RATES, ["bagz"], 1, 2), *ROWS]
    report.write_page(Results(cases={"local/cold-take/images": Outcome(rows)}), page)
    assert page.read_text().splitlines() == [
        "Before",
        report.start_marker("cold"),
        "| Work | Median | Range |",
        "| --- | --- | --- |",
        "| cold `take` of 256, images | 0.9 times the rate of bagz | 0.5 to 1.2 |",
        report.END,
        report.start_marker("s3"),
        "old s3",
        report.END,
        "After",
    ]
