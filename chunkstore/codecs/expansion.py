"""How far one value may grow when it is decoded."""

MAX_DECODED = 1 << 30
"""The most bytes that one compressed value (`gz`, `npz`, audio) may expand to."""


def too_large() -> ValueError:
    return ValueError(
        f"it expands to more than the limit of {MAX_DECODED:,} bytes for one value; "
        "to read it anyway, give the field a function of your own in decoders="
    )
