"""An S3 server on loopback, for tests and benchmarks: MinIO if it is on the path, else moto.

with S3Server() as server:
    os.environ.update(server.environment())
    url = server.new_url()

`python -m tools.s3_server` runs one until Ctrl-C, and prints the variables that reach it.
"""

from __future__ import annotations

import http.client
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

ACCESS_KEY = "chunkstore-test"
SECRET_KEY = "dummy-secret-for-loopback"
REGION = "us-east-1"
BUCKET = "bucket"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(endpoint: str) -> dict[str, str]:
    """The variables that send every AWS client to `endpoint`, with dummy keys, and nowhere else."""
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


def sign(method: str, url: str, headers: dict[str, str], body: bytes) -> dict[str, str]:
    """`headers`, with a signature made from the dummy keys."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, url, headers, body)
    S3SigV4Auth(Credentials(ACCESS_KEY, SECRET_KEY), "s3", REGION).add_auth(request)
    return dict(request.headers.items())


class S3Server:
    """A running server with one empty bucket. Its data goes in a temporary folder inside `folder`.

    With `tls`, which needs MinIO, `authority` is the file that a client must trust.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None, *, tls: bool = False) -> None:
        minio = shutil.which("minio")
        self.kind = "minio" if minio else "moto"
        self.port = free_port()
        self.endpoint = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self._folder = Path(tempfile.mkdtemp(prefix="s3-server-", dir=folder))
        self.authority = self._make_certificates() if tls else None
        if minio:
            command = [minio, "server", str(self._folder / "data"), "--quiet"]
            command += ["--address", f"127.0.0.1:{self.port}", "--certs-dir", str(self._folder / "certs")]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        settings = {
            "MINIO_ROOT_USER": ACCESS_KEY,
            "MINIO_ROOT_PASSWORD": SECRET_KEY,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
            "MINIO_API_REQUESTS_MAX": "1024",
        }
        with open(self._folder / "log", "wb") as log:
            self._process = subprocess.Popen(
                command,
                env=os.environ | self.environment() | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self._create_bucket()
        except BaseException:
            self.stop()
            raise

    def environment(self) -> dict[str, str]:
        return environment(self.endpoint)

    def new_url(self) -> str:
        """An `s3://` URL with nothing under it."""
        return f"s3://{BUCKET}/{secrets.token_hex(6)}"

    def request(self, method: str, target: str, body: bytes = b"") -> int:
        """Send one signed request, and return its status."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        if self.authority:
            context = ssl.create_default_context(cafile=self.authority)
            connection = http.client.HTTPSConnection("127.0.0.1", self.port, timeout=30, context=context)
        with closing(connection):
            connection.request(method, target, body, sign(method, self.endpoint + target, {}, body))
            return connection.getresponse().status

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _make_certificates(self) -> Path:
        import trustme

        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        (self._folder / "certs").mkdir()
        certificate.private_key_pem.write_to_path(self._folder / "certs/private.key")
        certificate.cert_chain_pems[0].write_to_path(self._folder / "certs/public.crt")
        authority.cert_pem.write_to_path(self._folder / "authority.pem")
        return self._folder / "authority.pem"

    def _create_bucket(self) -> None:
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and self._process.poll() is None:
            with suppress(OSError, http.client.HTTPException):
                if self.request("PUT", f"/{BUCKET}") in (200, 409):
                    return
            time.sleep(0.05)
        raise RuntimeError(f"{self.kind} did not start:\n{(self._folder / 'log').read_text()}")

    def __enter__(self) -> S3Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def main() -> None:
    with S3Server() as server, suppress(KeyboardInterrupt):
        for name, value in server.environment().items():
            print(f"export {name}={value}")
        print(f"# {server.kind} is serving s3://{BUCKET}", flush=True)
        while True:
            time.sleep(3600)


if __name__ == "__main__":
    main()
