"""Types of image, sound and video files, by a name's extension or by a file's first bytes."""

import re
from typing import NamedTuple

from chunkstore.codecs.extensions import split_extension

SIGNATURE_BYTES = 32


class FileType(NamedTuple):
    extension: str
    media_type: str
    signature: bytes = rb"(?!)"
    """A pattern that the file's first bytes match."""

    @property
    def medium(self) -> str:
        """image, audio or video."""
        return self.media_type.partition("/")[0]


_TYPES = (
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
    FileType("mp3", "audio/mpeg", rb"ID3[\2-\4]\0|\xff[\xfb\xf3\xe3]"),
    FileType("aac", "audio/aac"),
    FileType("m4a", "audio/mp4", rb"....ftypM4A "),
    FileType("mov", "video/quicktime", rb"....ftypqt  "),
    FileType("mp4", "video/mp4", rb"....ftyp(iso.|mp4.|avc1|dash|M4V )"),
    FileType("webm", "video/webm", rb"\x1a\x45\xdf\xa3"),
)
_BY_EXTENSION = {own.extension: own for own in _TYPES}


def named_type(name: str) -> FileType | None:
    return _BY_EXTENSION.get(split_extension(name)[1])


def sniff(start: bytes) -> FileType | None:
    return next((own for own in _TYPES if re.match(own.signature, start, re.DOTALL)), None)
