"""Arrow's timestamps and dates as stored values, and back, with no Python object for each."""

from __future__ import annotations

from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chunkstore.codecs import times
from chunkstore.codecs.kinds import DATE, DATETIME, ZONED, FieldType
from chunkstore.tables.buffers import StoredValues

_INSTANT = [("us", "<i8"), ("ns", "<u2")]
_RANGE = np.array([datetime.min, datetime.max], "M8[us]")
_LAST_IN_NANOSECONDS = (1 << 63) // 1000 - 1


def time_type(arrow_type: pa.DataType) -> FieldType | None:
    if pa.types.is_timestamp(arrow_type):
        return ZONED if arrow_type.tz else DATETIME
    return DATE if pa.types.is_date(arrow_type) else None


def stored_times(array: pa.Array) -> pa.LargeBinaryArray:
    """The stored bytes of each timestamp or date. Raises `ValueError`, with the cause alone."""
    is_date = pa.types.is_date(array.type)
    if is_date:
        unit = "D"
        counts = array.cast(pa.date32()).cast(pa.int32()).fill_null(0).to_numpy()
    else:
        unit = array.type.unit
        counts = array.cast(pa.int64()).fill_null(0).to_numpy()
    if unit != "ns":
        first, last = _RANGE.astype(f"M8[{unit}]").astype(np.int64)
        if counts.min(initial=0) < first or counts.max(initial=0) > last:
            raise ValueError(times.OUT_OF_RANGE)
    records = counts.astype("<i4") if is_date else _instants(counts, unit, array.type.tz)
    values = pa.Array.from_buffers(pa.binary(records.itemsize), len(array), [None, pa.py_buffer(records)])
    return pc.if_else(array.is_valid(), values.cast(pa.large_binary()), None)


def _instants(counts: np.ndarray, unit: str, zone: str | None) -> np.ndarray:
    name = times.zone_name(pa.scalar(0, pa.timestamp("s", zone)).as_py()).encode() if zone else b""
    records = np.zeros(len(counts), [*_INSTANT, ("zone", f"S{len(name)}")] if name else _INSTANT)
    if name:
        records["zone"] = name
    if unit == "ns":
        records["us"], records["ns"] = np.divmod(counts, 1000)
    else:
        records["us"] = counts.view(f"M8[{unit}]").astype("M8[us]").view(np.int64)
    return records


def dates_of(stored: StoredValues) -> pa.Array:
    return pa.array(np.frombuffer(stored.joined(), "<i4"), pa.int32()).cast(pa.date32())


def instants_of(stored: StoredValues) -> np.ndarray:
    """Records of microseconds, `us`, and further nanoseconds, `ns`."""
    data = np.frombuffer(stored.joined(), np.uint8)
    return data[stored.offsets()[:-1, None] + np.arange(times.INSTANT.size)].reshape(-1).view(_INSTANT)


def zones_of(stored: StoredValues) -> set[str]:
    names = pc.unique(pc.binary_slice(stored.values, times.INSTANT.size, 1 << 20))
    return {name.decode() for name in names.to_pylist()}


def timestamps(instants: np.ndarray, arrow_type: pa.TimestampType) -> pa.Array:
    """Raises `OverflowError` for a time that the type's nanoseconds cannot reach."""
    counts = instants["us"]
    if arrow_type.unit == "ns":
        if np.abs(counts).max(initial=0) > _LAST_IN_NANOSECONDS:
            raise OverflowError
        counts = 1000 * counts + instants["ns"]
    return pa.array(np.ascontiguousarray(counts)).cast(arrow_type)
