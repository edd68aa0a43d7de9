"""Azurite, the emulator of Azure Blob Storage, on loopback. `npm install azurite` gives `azurite-blob`."""

from __future__ import annotations

import base64
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tools.s3_server import free_port

PROGRAM = "azurite-blob"
ACCOUNT = "chunkstoretest"
KEY = base64.b64encode(b"dummy-key-for-loopback").decode()


def connection_string(endpoint: str, credential: str = f"AccountKey={KEY}") -> str:
    return f"AccountName={ACCOUNT};BlobEndpoint={endpoint}/{ACCOUNT};{credential}"


@contextmanager
def running(folder: Path) -> Iterator[str]:
    """A server with one empty account, kept in memory. It gives its endpoint, and logs to `folder`."""
    port = free_port()
    command = [PROGRAM, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    with open(folder / "log", "wb") as log:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        )
    try:
        if not _comes_up(process, port):
            raise RuntimeError(f"{PROGRAM} did not start:\n{(folder / 'log').read_text()}")
        yield f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def _comes_up(process: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline and process.poll() is None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
            return True
        time.sleep(0.05)
    return False
