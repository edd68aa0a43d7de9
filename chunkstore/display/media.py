"""Which values a browser can play, by their field's extension or by their first bytes."""

import re

from chunkstore.codecs.extensions import split_extension
from chunkstore.format.manifest import Field

SIGNATURE_BYTES = 16

_TYPE_OF_EXTENSION = {
    "aac": "audio/aac",
    "flac": "audio/flac",
    "m4a": "audio/mp4",
    "mp3": "audio/mpeg",
    "ogg": "audio/ogg",
    "opus": "audio/ogg",
    "wav": "audio/wav",
    "mov": "video/quicktime",
    "mp4": "video/mp4",
    "webm": "video/webm",
}
_TYPE_OF_SIGNATURE = {
    rb"RIFF....WAVE": "audio/wav",
    rb"fLaC[\0\x80]": "audio/flac",
    rb"OggS\0": "audio/ogg",
    rb"ID3[\2-\4]\0|\xff[\xfb\xf3\xe3]": "audio/mpeg",
    rb"....ftypM4A ": "audio/mp4",
    rb"....ftypqt  ": "video/quicktime",
    rb"....ftyp(iso.|mp4.|avc1|dash|M4V )": "video/mp4",
    rb"\x1a\x45\xdf\xa3": "video/webm",
}


def named_media_type(field: Field) -> str | None:
    if field.kind != "bytes":
        return None
    _, extension = split_extension(field.name)
    return _TYPE_OF_EXTENSION.get(extension)


def sniffed_media_type(start: bytes) -> str | None:
    for signature, media_type in _TYPE_OF_SIGNATURE.items():
        if re.match(signature, start, re.DOTALL):
            return media_type
    return None
