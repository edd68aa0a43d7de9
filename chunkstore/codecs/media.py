"""Types of image, sound and video files, by a name's extension or by a file's first bytes."""

import re
from functools import lru_cache
from typing import NamedTuple

from chunkstore.codecs.audio import SOUND_EXTENSIONS
from chunkstore.codecs.extensions import split_extension

SIGNATURE_BYTES = 64
IMAGE_EXTENSIONS = frozenset([
    "jpg", "jpeg", "png", "gif", "webp", "avif", "bmp", "tif", "tiff", "ppm", "pgm", "pbm",
    "pnm", "jp2", "qoi", "jfif", "ico", "tga",
])  # fmt: skip


class FileType(NamedTuple):
    extension: str
    media_type: str
    signature: bytes = rb"(?!)"
    """A pattern that the file's first bytes match."""

    @property
    def medium(self) -> str:
        """image, audio or video."""
        return self.media_type.partition("/")[0]


_SHOWN = (
    FileType("jpg", "image/jpeg", rb"\xff\xd8\xff"),
    FileType("png", "image/png", rb"\x89PNG\r\n\x1a\n"),
    FileType("gif", "image/gif", rb"GIF8[79]a"),
    FileType("webp", "image/webp", rb"RIFF....WEBP"),
    FileType("bmp", "image/bmp", rb"BM....\0{4}.....\0{3}"),
    FileType("tif", "image/tiff", rb"II\*\0|MM\0\*"),
    FileType("wav", "audio/wav", rb"RIFF....WAVE"),
    FileType("flac", "audio/flac", rb"fLaC[\0\x80]"),
    FileType("ogg", "audio/ogg", rb"OggS\0"),
    FileType("opus", "audio/ogg"),
    FileType("mp3", "audio/mpeg", rb"ID3[\2-\4]\0|\xff[\xfa\xfb\xf2\xf3\xe2\xe3]"),
    FileType("aac", "audio/aac"),
    FileType("m4a", "audio/mp4", rb"....ftypM4A "),
    FileType("mov", "video/quicktime", rb"....ftypqt  "),
    FileType("mp4", "video/mp4", rb"....ftyp(iso.|mp4.|avc1|dash|M4V )"),
    FileType("webm", "video/webm", rb"\x1a\x45\xdf\xa3"),
)
"""The types that the page draws or plays. Their signatures are enough to tell them from any other bytes."""
_OTHERS = (
    FileType("avif", "image/avif", rb"....ftypavi[fs]"),
    FileType("heic", "image/heic", rb"....ftyphei[cx]"),
    FileType("jp2", "image/jp2", rb"\0\0\0\x0cjP  "),
    FileType("qoi", "image/qoi", rb"qoif"),
    FileType("ico", "image/x-icon", rb"\0\0\x01\0[^\0]\0"),
    FileType("pbm", "image/x-portable-bitmap", rb"P[14]\s"),
    FileType("pgm", "image/x-portable-graymap", rb"P[25]\s"),
    FileType("ppm", "image/x-portable-pixmap", rb"P[36]\s"),
    FileType("aac", "audio/aac", rb"\xff[\xf1\xf9]"),
    FileType("aiff", "audio/aiff", rb"FORM....AIF[FC]"),
    FileType("au", "audio/basic", rb"\.snd"),
    FileType("caf", "audio/x-caf", rb"caff"),
    FileType("rf64", "audio/wav", rb"RF64"),
    FileType("sph", "audio/x-nist", rb"NIST_1A"),
    FileType("avi", "video/x-msvideo", rb"RIFF....AVI "),
    FileType("mkv", "video/x-matroska", rb"\x1a\x45\xdf\xa3.{,48}matroska"),
    FileType("mpg", "video/mpeg", rb"\0\0\x01[\xba\xb3]"),
    FileType("flv", "video/x-flv", rb"FLV\x01"),
)


def named_type(name: str, *, shown: bool = False) -> FileType | None:
    """The type that a name's extension stands for; with `shown`, only one that the page draws or plays."""
    extension = split_extension(name)[1]
    return next((own for own in _types(shown) if own.extension == extension), None)


def sniff(start: bytes, *, shown: bool = False) -> FileType | None:
    """The type of a file that begins so; with `shown`, only one that the page draws or plays."""
    return next((own for own in _types(shown) if re.match(own.signature, start, re.DOTALL)), None)


def _types(shown: bool) -> tuple[FileType, ...]:
    return _SHOWN if shown else _OTHERS + _SHOWN


@lru_cache(maxsize=4096)
def medium_of_name(name: str) -> str | None:
    extension = split_extension(name)[1]
    if extension in IMAGE_EXTENSIONS:
        return "image"
    if extension in SOUND_EXTENSIONS:
        return "audio"
    named = named_type(name)
    return named.medium if named else None
