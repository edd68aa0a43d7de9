"""How soon the page has its first cards, or its first overview, of a million samples on a local disk."""

from __future__ import annotations

import json
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

from benchmarks import tables
from benchmarks.files import warm
from benchmarks.harness import Bench, Case, timed
from benchmarks.results import Row, check
from chunkstore.viewer.filters import prepare_for_conditions
from chunkstore.viewer.server import ViewServer
from chunkstore.viewer.shelf import Shelf

PAGE = 60
Ask = Callable[..., Any]


def _ask(server: ViewServer, route: str, **parameters: Any) -> Any:
    """The first record of the answer."""
    with build_opener(ProxyHandler({})).open(f"{server.url}api/{route}?{urlencode(parameters)}") as reply:
        return next(record for record in map(json.loads, reply) if set(map(str, record)) != {"progress"})


def _first_page(route: str, parameters: dict[str, Any], ask: Ask, dataset: str) -> None:
    listed = ask(route, dataset=dataset, **parameters)
    cards = ask("page", dataset=listed["token"], start=0, count=PAGE)
    check(0 < len(cards) == min(listed["samples"], PAGE), "the first page is not full")


def _overview(column: str, ask: Ask, dataset: str) -> None:
    check(bool(ask("overview", dataset=dataset, column=column)["bars"]), "the overview has no histogram")


WORK = {
    "a common condition on JSON": partial(_first_page, "filter", {"text": tables.ON_JSON, "first": PAGE}),
    "a rare condition on JSON": partial(
        _first_page, "filter", {"text": "json.width = 64 AND json.height = 64", "first": PAGE}
    ),
    "common words": partial(_first_page, "filter", {"text": "photo thing", "first": PAGE}),
    "a rare word": partial(_first_page, "filter", {"text": "777", "first": PAGE}),
    "a sort by a JSON key": partial(_first_page, "sort", {"column": "json.width"}),
    "a sort by a field": partial(_first_page, "sort", {"column": "score"}),
    "an overview of a JSON key": partial(_overview, "json.width"),
}


def first_pages(bench: Bench) -> Iterator[Row]:
    """The server's side, over HTTP. The browser's drawing is left out."""
    count = bench.scaled(tables.SAMPLES, least=2000)
    with bench.scratch() as folder:
        tables.write_samples(folder, count)
        warm(folder)
        prepare_for_conditions()
        with ViewServer(Shelf(folder)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            ask = partial(_ask, server)
            dataset = ask("dataset")["token"]
            for name, work in WORK.items():
                seconds = [timed(partial(work, ask, dataset)) for _ in range(bench.rounds)]
                yield Row(f"the page, {count:,} samples: {name}", "s", seconds, "lower", 2)
            server.shutdown()


CASES: dict[str, Case] = {"first": first_pages}
