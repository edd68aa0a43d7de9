"""The command line: run cases, prepare their data, list them, or write the report."""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks import peers, report, runner
from benchmarks.harness import Bench
from benchmarks.probe import ROOT
from benchmarks.results import OURS, Results
from benchmarks.workloads import SAMPLES

COMMANDS = {
    "run": "run the chosen cases, saving each row as it finishes (the default)",
    "prepare": "generate the workloads and the peers' stores, which `run` otherwise does as it goes",
    "list": "name the chosen cases",
    "report": "print the saved results beside their targets, or write the manual's tables and chart",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="tools/bench",
        description="\n".join(f"{name:9}{text}" for name, text in COMMANDS.items()),
        epilog="Exits with 1 if a case fails or gives wrong data, or if a must is missed at full size.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    others = [name for name in peers.MODULES if name != OURS]
    add = parser.add_argument
    add("command", nargs="?", default="run", choices=COMMANDS)
    add("--suites", nargs="+", choices=runner.SUITES, default=runner.SUITES)
    add("--workloads", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    add("--rows", nargs="+", default=[], metavar="PART", help="parts of case names, such as id or take/small")
    add("--peers", nargs="*", choices=others, default=others, help="a target's own peers always run")
    add("--rounds", type=int, default=5, help="default: 5")
    add("--scale", type=float, default=1.0, help="shrinks every workload; the targets hold at 1, the default")
    add("--work", type=Path, default=ROOT / ".bench", help="holds the data, up to 50 GB; default: .bench")
    add("--results", type=Path, help="the JSON file to add to; default: results.json in the work folder")
    add("--with-results", type=Path, nargs="+", default=[], help="more results for `report`; later ones win")
    add("--markdown", type=Path, help="the page whose tables `report` replaces")
    add("--chart", type=Path, help="where `report` puts the chart (.svg or .png)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.scale <= 0:
        parser.error("--rounds and --scale must be above 0")
    return arguments


def write_report(results_files: list[Path], markdown: Path | None, chart_file: Path | None) -> None:
    results = Results()
    for path in results_files:
        if not path.exists():
            sys.exit(f"There are no results in {path}. Run the benchmarks first, or pass --results.")
        results.add(Results.load(path))
    if markdown:
        report.write_page(results, markdown)
    else:
        print(report.scorecard(results))
    if chart_file:
        from benchmarks import chart

        chart.draw(results, chart_file)


def main() -> int:
    arguments = parse_arguments()
    kept = arguments.work.resolve() / f"scale-{arguments.scale:g}"
    results_file = arguments.results or kept / "results.json"
    if arguments.command == "report":
        write_report([results_file, *arguments.with_results], arguments.markdown, arguments.chart)
        return 0

    cases = runner.choose(runner.load_cases(arguments.suites), arguments.workloads, arguments.rows)
    if not cases:
        sys.exit("No case matches. `tools/bench list` names them all.")
    if arguments.command == "list":
        print("\n".join(cases))
        return 0

    kept.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=kept) as temporary:
        bench = Bench(kept, Path(temporary), arguments.scale, arguments.rounds, arguments.peers)
        if arguments.command == "prepare":
            runner.prepare(bench, arguments.workloads)
            return 0
        return 0 if runner.run(bench, cases, results_file) else 1


if __name__ == "__main__":
    sys.exit(main())
