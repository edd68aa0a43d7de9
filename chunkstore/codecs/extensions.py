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


def split_extension(field: str) -> tuple[str, str]:
    """What comes before a field's last extension, and that extension in lower case. `jpg` is its own."""
    stem, _, extension = field.rpartition(".")
    return stem, extension.lower()
