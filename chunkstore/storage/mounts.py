"""Telling local disks from network mounts, where a mapped file can vanish and kill the process."""

from __future__ import annotations

import os
import re
import sys

_LOCAL_KINDS = frozenset(
    {"apfs", "bcachefs", "btrfs", "erofs", "exfat", "ext2", "ext3", "ext4", "f2fs", "hfs", "jfs"}
    | {"ntfs3", "overlay", "ramfs", "rootfs", "squashfs", "tmpfs", "ufs", "vfat", "xfs", "zfs"}
)


def on_local_disk(path: str) -> bool:
    """Whether `path` is on a file system known to be local. On Windows, a mapped file cannot be deleted."""
    if os.name == "nt":
        return False
    path = os.path.realpath(path) + "/"
    # Of two mounts on one folder, the later hides the earlier.
    holders = {point: kind for point, kind in _mounts() if path.startswith(point.rstrip("/") + "/")}
    return bool(holders) and holders[max(holders, key=len)] in _LOCAL_KINDS


def _mounts() -> list[tuple[str, str]]:
    """Each mount's folder and kind of file system."""
    try:
        if sys.platform == "linux":
            with open("/proc/self/mounts", errors="surrogateescape") as table:
                rows = [line.split(" ") for line in table]
            return [(re.sub(r"\\([0-7]{3})", lambda m: chr(int(m[1], 8)), row[1]), row[2]) for row in rows]
        else:
            import subprocess

            listing = subprocess.run(["/sbin/mount"], capture_output=True, check=False).stdout
            return re.findall(r" on (.+) \((\w+)", os.fsdecode(listing))
    except OSError:
        return []
