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


def test_the_page_shows_saved_misses_failures_and_winning_peers(tmp_path):
    rows = [
        rate_row("reads", RATES, ["bagz"], 1, 2),
        cost_row("take", "requests", {OURS: [5], "lance": [7]}, 6),
    ]
    results = Results({"Hardware": "a box"}, {"a": Outcome(rows), "b": Outcome(scale=0.1, error="no disk")})
    results.save(tmp_path / "results.json")
    assert Results.load(tmp_path / "results.json") == results
    assert results.cases["a"].failed

    page = tmp_path / "page.md"
    page.write_text(f"Before\n{report.START}\nstale\n{report.END}\nAfter\n")
    report.write_page(results, page)
    lines = page.read_text().splitlines()
    assert (lines[0], lines[-1]) == ("Before", "After")
    assert "stale" not in lines
    assert "| reads | 0.9 times the rate of bagz | 0.5 to 1.2 | ≥ 1 | ≥ 2 | **missed** |" in lines
    assert "| take | 5 requests |  | ≤ 6 |  | must met |" in lines
    assert "| reads | 2 | **2.5** | 2 |" in lines
    assert "| take | **5** | 7 |" in lines
    assert "**`b` failed:** no disk" in lines
    assert "**Not at full size:** some cases ran at scale 0.1." in lines
