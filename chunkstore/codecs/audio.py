"""Sound to `(array, sample_rate)` and back, through the optional soundfile package."""

from __future__ import annotations

import io
import struct
from functools import cache

import numpy as np

from chunkstore.codecs import expansion

SOUND_EXTENSIONS = frozenset(
    [
        "wav",
        "wave",
        "flac",
        "ogg",
        "oga",
        "opus",
        "mp3",
        "aif",
        "aiff",
        "aifc",
        "au",
        "snd",
        "caf",
        "w64",
        "rf64",
        "sph",
        "nist",
        "voc",
    ]
)
"""What soundfile reads."""

_BLOCK_VALUES = 1 << 22
_UNKNOWN_LENGTH = 1 << 62


@cache
def has_soundfile() -> bool:
    try:
        import soundfile  # noqa: F401
    except (ImportError, OSError):  # OSError: its C library is missing
        return False
    return True


def decode_audio(data: bytes) -> tuple[np.ndarray, int]:
    """Values in -1..1, shaped (frames,) or (frames, channels); float32 unless that would round them."""
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(data)) as sound:
            dtype = np.dtype("f8" if sound.subtype in ("PCM_32", "DOUBLE") else "f4")
            if sound.frames >= _UNKNOWN_LENGTH:
                # soundfile seeks after each read, which fails at the end of a FLAC that gives no length.
                sound.seekable = lambda: False
            # Plain 8-bit sound grows fourfold, however long it is.
            room = max(expansion.MAX_DECODED, 4 * len(data)) // (sound.channels * dtype.itemsize)
            if room < sound.frames < _UNKNOWN_LENGTH:
                raise expansion.too_large()
            # In blocks, because the length in the header is only a claim.
            step = _BLOCK_VALUES // sound.channels
            blocks = [sound.read(step, dtype.name)]
            while len(blocks[-1]) == step:
                if len(blocks) * step > room:
                    raise expansion.too_large()
                blocks.append(sound.read(step, dtype.name))
            return np.concatenate(blocks), sound.samplerate
    except soundfile.LibsndfileError as error:
        raise ValueError(f"it is not sound that soundfile reads ({error.error_string})") from error


def encode_audio(extension: str, array: np.ndarray, rate: int) -> bytes:
    """A `wav` or `flac` file that holds exactly these values."""
    if array.ndim not in (1, 2) or array.dtype.name not in ("int16", "int32", "float32", "float64"):
        raise ValueError(f"an array of dtype {array.dtype} and shape {array.shape} is not sound")
    channels = 1 if array.ndim == 1 else array.shape[1]
    if not (0 < channels <= 256 and 0 < rate < 1 << 21):
        raise ValueError(f"{channels} channels at {rate} Hz is not sound; the shape is (frames, channels)")
    if extension == "wav":
        return _wav(array, channels, rate)
    return _flac(array, rate)


def _wav(array: np.ndarray, channels: int, rate: int) -> bytes:
    # Written here because libsndfile stamps a float wav with the time of day.
    if array.nbytes + 36 >= 1 << 32:
        raise ValueError("a wav file cannot hold 4 GiB or more")
    frame = channels * array.itemsize
    tag = 3 if array.dtype.kind == "f" else 1
    return b"".join(
        [
            struct.pack("<4sI8sI", b"RIFF", 36 + array.nbytes, b"WAVEfmt ", 16),
            struct.pack("<HHIIHH", tag, channels, rate, rate * frame, frame, 8 * array.itemsize),
            struct.pack("<4sI", b"data", array.nbytes),
            array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes(),
        ]
    )


def _flac(array: np.ndarray, rate: int) -> bytes:
    if not has_soundfile():
        raise ValueError("writing flac needs `pip install soundfile`")
    import soundfile

    full_scale = 1.0 if array.dtype.kind == "f" else 2.0 ** (8 * array.itemsize - 1)
    levels = array.astype(np.float64) * (2.0**31 / full_scale)
    is_in_range = np.all((levels >= -(2**31)) & (levels < 2**31))
    for bits in (16, 24):
        step = 2 ** (32 - bits)
        if is_in_range and not np.any(levels % step):
            stream = io.BytesIO()
            try:
                soundfile.write(stream, levels.astype(np.int32), rate, f"PCM_{bits}", format="FLAC")
            except soundfile.LibsndfileError as error:
                raise ValueError(f"flac cannot hold this sound ({error.error_string})") from error
            return stream.getvalue()
    raise ValueError("flac would round this sound to 24 bits; convert it to int16, or use a wav field")
