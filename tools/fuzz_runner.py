"""Runs one of the fuzz targets under atheris. `tools/fuzz` starts it."""

import argparse
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["chunkstore"]):
    from tools.fuzz_targets import TARGETS


def main() -> None:
    parser = argparse.ArgumentParser(prog="tools/fuzz")
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("seconds", type=int, nargs="?", default=600)
    arguments = parser.parse_args()
    target, seeds = TARGETS[arguments.target]
    findings = Path(__file__).parent.parent / "tests" / "fuzz_findings"
    findings.mkdir(exist_ok=True)
    corpus = Path(tempfile.gettempdir(), f"chunkstore-corpus-{arguments.target}")
    corpus.mkdir(exist_ok=True)
    for number, seed in enumerate(seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    limits = [f"-max_total_time={arguments.seconds}", "-timeout=20", "-rss_limit_mb=2048", "-max_len=20000"]
    atheris.Setup(
        [sys.argv[0], *limits, f"-artifact_prefix={findings}/{arguments.target}-", str(corpus)], target
    )
    atheris.Fuzz()


if __name__ == "__main__":
    main()
