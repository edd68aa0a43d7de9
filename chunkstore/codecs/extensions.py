"""What webdataset's extensions mean. Images are whatever Pillow reads, so they are not listed."""

FORMATS = {
    extension: name
    for name, extensions in {
        "int": ("cls", "cls2", "index", "inx", "id"),
        "text": ("txt", "text", "transcript"),
        "json": ("json", "jsn"),
        "msgpack": ("mp", "msg", "msgpack"),
        "npy": ("npy",),
        "npz": ("npz",),
        "ten": ("ten", "tb"),
        "audio": ("wav", "flac", "ogg"),
        "pickle": ("pyd", "pkl", "pickle"),
        "torch": ("pth",),
        "gzip": ("gz",),
    }.items()
    for extension in extensions
}
DOCUMENTS = ("json", "msgpack")
"""The formats whose values may have keys."""


def split_extension(field: str) -> tuple[str, str]:
    """What comes before a field's last extension, and that extension in lower case. `jpg` is its own."""
    stem, _, extension = field.rpartition(".")
    return stem, extension.lower()


def inner_extension(field: str) -> str:
    """The extension under any gzip."""
    return split_extension(field.lower().removesuffix(".gz"))[1]


def format_of_name(field: str) -> str | None:
    return FORMATS.get(inner_extension(field))
