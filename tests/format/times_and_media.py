"""What `tests/fixtures/times` and `media` hold, and how they were written. They must never be replaced."""

from datetime import UTC, date, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

from chunkstore.codecs.kinds import AUDIO, IMAGE
from tests.support import ROOT, build

FIXTURES = ROOT / "tests/fixtures"
TIMES = [
    {
        "__key__": "a",
        "day": date(2024, 5, 1),
        "local": datetime(2024, 5, 1, 9, 0, 0, 250),
        "at": datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
    },
    {"__key__": "b", "day": date.min, "local": datetime.max, "at": datetime(1969, 7, 20, 20, 17, tzinfo=UTC)},
    {"__key__": "c", "at": datetime(2024, 5, 1, 12, tzinfo=timezone(-timedelta(hours=3, minutes=30)))},
]
PICTURE = b"P5 2 1 255\n\x00\xff"
SOUND = b".snd" + b"".join(n.to_bytes(4) for n in (24, 4, 3, 8000, 1)) + b"\x40\x00\xc0\x00"


def write_times(url):
    return build(url, TIMES)


def write_media(url):
    return build(url, [{"__key__": "a", "picture": IMAGE.mark(PICTURE), "sound": AUDIO.mark(SOUND)}])
