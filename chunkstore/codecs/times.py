"""Dates and times to stored bytes and back. Errors give the cause alone."""

from __future__ import annotations

import struct
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Any

import numpy as np

from chunkstore.errors import UnsupportedFormatError

DAY = struct.Struct("<i")
"""Days since 1970."""
INSTANT = struct.Struct("<qH")
"""Microseconds since 1970, and further nanoseconds. The name of a zone may follow."""
OUT_OF_RANGE = "it is outside the years 1 to 9999"

_EPOCH = datetime(1970, 1, 1)
_MICROSECOND = timedelta(microseconds=1)
_UNITS_OF_DATES = ("Y", "M", "W", "D")


def is_not_a_time(value: Any) -> bool:
    """Whether this is NumPy's or pandas' `NaT`, which stands for an absent time."""
    return isinstance(value, date | np.datetime64) and bool(value != value)


def is_date(value: date | np.datetime64) -> bool:
    if isinstance(value, np.datetime64):
        return np.datetime_data(value.dtype)[0] in _UNITS_OF_DATES
    return not isinstance(value, datetime)


def pack_date(value: date | np.datetime64) -> bytes:
    day = value.astype("M8[D]").item() if isinstance(value, np.datetime64) else value
    if not isinstance(day, date):
        raise ValueError(OUT_OF_RANGE)
    return DAY.pack(day.toordinal() - _EPOCH.toordinal())


def unpack_date(data: bytes) -> date:
    return date.fromordinal(DAY.unpack(data)[0] + _EPOCH.toordinal())


def pack_datetime(value: datetime | np.datetime64) -> bytes:
    if isinstance(value, np.datetime64):
        return _pack_numpy(value)
    if not 1 <= value.year <= 9999:
        raise ValueError(OUT_OF_RANGE)
    # A plain datetime, since pandas' own arithmetic has a narrower range.
    since_epoch = datetime(*value.timetuple()[:6], value.microsecond) - _EPOCH
    offset = value.utcoffset()
    zone = ""
    if offset is not None:
        since_epoch -= offset
        zone = zone_name(value)
        if not datetime.min - _EPOCH <= since_epoch <= datetime.max - _EPOCH:
            raise ValueError(f"in UTC {OUT_OF_RANGE}")
    return INSTANT.pack(since_epoch // _MICROSECOND, getattr(value, "nanosecond", 0)) + zone.encode()


def _pack_numpy(value: np.datetime64) -> bytes:
    if np.datetime_data(value.dtype)[0] in ("ps", "fs", "as"):
        raise ValueError("it is finer than nanoseconds; cast it to datetime64[ns]")
    if np.datetime_data(value.dtype)[0] == "ns":
        return INSTANT.pack(*divmod(value.astype("M8[ns]").item(), 1000))  # type: ignore[call-overload]
    plain = value.item()
    if not isinstance(plain, datetime):
        raise ValueError(OUT_OF_RANGE)
    return pack_datetime(plain)


def unpack_datetime(data: bytes) -> datetime:
    microseconds, nanoseconds = INSTANT.unpack_from(data)
    value = _EPOCH + microseconds * _MICROSECOND
    zone = zone_named(data[INSTANT.size :].decode()) if len(data) > INSTANT.size else None
    if nanoseconds:
        return _timestamp(1000 * microseconds + nanoseconds, zone)
    if zone:
        value = value.replace(tzinfo=UTC)
        # Tables mark "never" with the last moment of 9999, which no zone to the east can show.
        with suppress(OverflowError):
            value = value.astimezone(zone)
    return value


def _timestamp(nanoseconds: int, zone: tzinfo | None) -> datetime:
    try:
        from pandas import Timestamp
    except ImportError:
        raise UnsupportedFormatError(
            "A time has nanoseconds, which only pandas' Timestamp holds. Run `pip install pandas`."
        ) from None
    return Timestamp(nanoseconds, tz=UTC).tz_convert(zone) if zone else Timestamp(nanoseconds)


def zone_name(value: datetime) -> str:
    """The zone's name in the IANA database, from zoneinfo or pytz; or else its offset, such as `+02:00`."""
    name = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
    with suppress(UnsupportedFormatError, ValueError):
        if isinstance(name, str) and zone_named(name):
            return name
    return value.isoformat(timespec="seconds")[19:] if value.utcoffset() else "UTC"


@lru_cache(maxsize=1024)
def zone_named(name: str) -> tzinfo | None:
    from zoneinfo import ZoneInfo

    if name == "UTC":
        return UTC
    if name.startswith(("+", "-")):
        return time.fromisoformat(f"00:00{name}").tzinfo
    try:
        return ZoneInfo(name)
    except (KeyError, OSError):
        raise UnsupportedFormatError(
            f"The time zone {name!r:.80} is not known here. Run `pip install -U tzdata`."
        ) from None
