"""A loopback HTTP proxy that counts, delays and breaks requests.

with FaultProxy(server.endpoint) as proxy:      # process=True keeps its CPU out of this process
    os.environ.update(proxy.environment())
    proxy.configure(delay=0.1, rate=0.1, seed=1)
    ...
    print(proxy.stats().requests)

`python -m tools.fault_proxy UPSTREAM --delay 0.1 --rate 0.1` runs one until Ctrl-C.
"""

from __future__ import annotations

import argparse
import asyncio
import http.client
import json
import random
import re
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from tools import s3_server

FAULTS = ("503", "reset", "short_body", "lost_reply")
_CONTROL = "/_fault_proxy/"
_Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass
class Settings:
    delay: float = 0.0
    """Seconds added to every request."""
    rate: float = 0.0
    """The share of matching requests that meet one of `faults`."""
    faults: Sequence[str] = FAULTS
    """Of `FAULTS`, or any HTTP status. After "lost_reply" and "short_body" the server has acted."""
    match: str = ""
    """A regular expression that "METHOD /target" must hold to be broken."""
    limit: int | None = None
    """The most requests to break."""
    ignore: Sequence[str] = ()
    """Request headers to drop, such as "If-None-Match" or "Range"."""
    seed: int = 0


@dataclass
class Stats:
    requests: int = 0
    bytes_down: int = 0
    """Bytes in the bodies of replies."""
    bytes_up: int = 0
    round_trips: int = 0
    """The longest chain of requests, each begun after the last was answered. Measure it with a delay."""
    most_in_flight: int = 0
    faults: int = 0
    log: list[str] = field(default_factory=list)
    """Each request as "METHOD /target", then its range if it has one."""


@dataclass
class _Message:
    first_line: str
    headers: dict[str, str]
    body: bytes = b""

    @property
    def summary(self) -> str:
        """Of a request: "METHOD /target"."""
        return self.first_line.rpartition(" ")[0]

    @property
    def is_head_request(self) -> bool:
        return self.first_line.startswith("HEAD")

    def head(self) -> bytes:
        lines = [self.first_line, *(f"{name}: {value}" for name, value in self.headers.items()), "", ""]
        return "\r\n".join(lines).encode("latin-1")


async def _read_head(reader: asyncio.StreamReader) -> _Message:
    head = await reader.readuntil(b"\r\n\r\n")
    first_line, *lines = head.decode("latin-1").removesuffix("\r\n\r\n").split("\r\n")
    pairs = (line.partition(":") for line in lines)
    return _Message(first_line, {name.lower(): value.strip() for name, _, value in pairs})


async def _read_chunked(reader: asyncio.StreamReader) -> bytes:
    parts = []
    while True:
        size_line = await reader.readline()
        size = int(size_line.partition(b";")[0], 16)
        if not size:
            break
        parts.append(await reader.readexactly(size))
        await reader.readexactly(len(b"\r\n"))
    # Any trailers are dropped. A blank line ends them.
    while (await reader.readline()).strip():
        pass
    return b"".join(parts)


async def _read_body(reader: asyncio.StreamReader, message: _Message, *, until_closed: bool) -> None:
    if message.headers.pop("transfer-encoding", None):
        message.body = await _read_chunked(reader)
    elif "content-length" in message.headers:
        message.body = await reader.readexactly(int(message.headers["content-length"]))
    elif until_closed:
        message.body = await reader.read()
    else:
        return
    message.headers["content-length"] = str(len(message.body))


def _reply(status: str, body: bytes) -> _Message:
    return _Message(f"HTTP/1.1 {status} Proxy", {"content-length": str(len(body))}, body)


def _drop_headers(request: _Message, names: Sequence[str]) -> None:
    dropped = [name for name in names if request.headers.pop(name.lower(), None) is not None]
    if dropped and request.headers.get("authorization", "").startswith("AWS4"):
        method, target, _ = request.first_line.split(" ")
        url = f"http://{request.headers['host']}{target}"
        signed = s3_server.sign(method, url, request.headers, request.body)
        request.headers = {name.lower(): value for name, value in signed.items()}


def _reset_on_close(writer: asyncio.StreamWriter) -> None:
    """Lingering for no time makes the kernel send a reset, in place of an orderly end."""
    linger = struct.pack("ii", 1, 0)
    writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)


class _Relay:
    """The proxy itself. It lives on one event loop."""

    def __init__(self, upstream: str, settings: Settings) -> None:
        address = urlsplit(upstream)
        if address.scheme != "http" or address.hostname not in ("127.0.0.1", "localhost"):
            raise ValueError(f"The upstream must be plain HTTP on loopback, not {upstream}.")
        self._port = address.port
        self._idle: list[_Link] = []
        self._clients: set[asyncio.StreamWriter] = set()
        self._in_flight = 0
        self._configure(settings)
        self._reset()

    async def serve(self, listener: socket.socket) -> None:
        """Serve until told to stop."""
        self._stopped = asyncio.Event()
        server = await asyncio.start_server(self._serve_client, sock=listener, backlog=1024)
        await self._stopped.wait()
        server.close()
        for writer in [*self._clients, *(writer for _, writer in self._idle)]:
            writer.close()

    def _configure(self, settings: Settings) -> None:
        self._settings = settings
        self._random = random.Random(settings.seed)
        self._broken = 0

    def _reset(self) -> None:
        self._stats = Stats()
        self._answered_depth = 0

    def _control(self, command: str, body: bytes) -> _Message:
        if command == "configure":
            self._configure(Settings(**json.loads(body)))
        elif command == "reset":
            self._reset()
        elif command == "stop":
            self._stopped.set()
        answer = asdict(self._stats) if command == "stats" else {}
        return _reply("200", json.dumps(answer).encode())

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(writer)
        with suppress(OSError, EOFError, asyncio.CancelledError), closing(writer):
            while await self._serve_request(reader, writer):
                await writer.drain()
        self._clients.discard(writer)

    async def _serve_request(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> bool:
        """Answer one request. Returns whether the connection stays open."""
        request = await _read_head(reader)
        if request.headers.pop("expect", None):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        await _read_body(reader, request, until_closed=False)
        _, target, _ = request.first_line.split(" ")
        fault = None
        reply: _Message | None
        if target.startswith(_CONTROL):
            reply = self._control(target.removeprefix(_CONTROL), request.body)
        else:
            fault = self._choose_fault(request.summary)
            reply = await self._count_and_answer(request, fault)
        if reply is None:
            _reset_on_close(writer)
            return False
        writer.write(reply.head() + reply.body)
        return fault != "short_body" and request.headers.get("connection") != "close"

    def _choose_fault(self, summary: str) -> str | None:
        settings = self._settings
        if self._broken == settings.limit or not re.search(settings.match, summary):
            return None
        if self._random.random() >= settings.rate:
            return None
        self._broken += 1
        self._stats.faults += 1
        return self._random.choice(settings.faults)

    async def _count_and_answer(self, request: _Message, fault: str | None) -> _Message | None:
        # The counts may be reset while this request is in flight.
        stats = self._stats
        depth = self._answered_depth + 1
        self._in_flight += 1
        stats.requests += 1
        stats.bytes_up += len(request.body)
        stats.round_trips = max(stats.round_trips, depth)
        stats.most_in_flight = max(stats.most_in_flight, self._in_flight)
        stats.log.append(f"{request.summary} {request.headers.get('range', '')}".rstrip())
        try:
            reply = await self._answer(request, fault)
        finally:
            self._in_flight -= 1
        if reply:
            stats.bytes_down += len(reply.body)
        if stats is self._stats:
            self._answered_depth = max(self._answered_depth, depth)
        return reply

    async def _answer(self, request: _Message, fault: str | None) -> _Message | None:
        """The reply to send, or None to reset the connection."""
        if self._settings.delay:
            await asyncio.sleep(self._settings.delay)
        if fault == "reset":
            return None
        if fault and fault.isdigit():
            if request.is_head_request:
                return _reply(fault, b"")
            code = "SlowDown" if fault == "503" else "InjectedFault"
            body = f"<Error><Code>{code}</Code><Message>Injected by the proxy.</Message></Error>"
            return _reply(fault, body.encode())
        _drop_headers(request, self._settings.ignore)
        reply = await self._forward(request)
        if fault == "lost_reply" or (fault == "short_body" and not reply.body):
            return None
        if fault == "short_body":
            reply.body = reply.body[: len(reply.body) // 2]
        return reply

    async def _connect(self) -> _Link:
        """An idle link to the upstream that is still open, or else a new one."""
        while self._idle:
            reader, writer = self._idle.pop()
            if not reader.at_eof():
                return reader, writer
            writer.close()
        return await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 20)

    async def _forward(self, request: _Message) -> _Message:
        reader, writer = await self._connect()
        try:
            writer.write(request.head() + request.body)
            reply = await _read_head(reader)
            version, status = reply.first_line.split(" ")[:2]
            if not request.is_head_request and status not in ("204", "304"):
                await _read_body(reader, reply, until_closed=True)
        except BaseException:
            writer.close()
            raise
        if reply.headers.pop("connection", "").lower() == "close" or version != "HTTP/1.1":
            writer.close()
        else:
            self._idle.append((reader, writer))
        reply.first_line = "HTTP/1.1" + reply.first_line[len(version) :]
        return reply


class FaultProxy:
    """A running proxy in front of `upstream`, on a thread or in a process of its own."""

    def __init__(self, upstream: str, *, process: bool = False, **settings: Any) -> None:
        self._worker: subprocess.Popen[str] | threading.Thread
        if process:
            command = [sys.executable, "-m", "tools.fault_proxy", upstream]
            root = Path(__file__).parent.parent
            self._worker = subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True)
            assert self._worker.stdout
            with self._worker.stdout as output:
                self.endpoint = output.readline().strip()
        else:
            relay = _Relay(upstream, Settings())
            listener, self.endpoint = _listen(0)
            self._worker = threading.Thread(target=asyncio.run, args=(relay.serve(listener),), daemon=True)
            self._worker.start()
        self._running = True
        self.configure(**settings)

    def environment(self) -> dict[str, str]:
        """The variables that send S3 clients through this proxy."""
        return s3_server.environment(self.endpoint)

    def configure(self, **settings: Any) -> None:
        """Replace all `Settings`: those not given go back to their defaults."""
        self._call("configure", asdict(Settings(**settings)))

    def stats(self) -> Stats:
        """The counts since the start or the last `reset`."""
        return Stats(**self._call("stats"))

    def reset(self) -> None:
        self._call("reset")

    def stop(self) -> None:
        """Close the port and every connection, as a dead server does."""
        if self._running:
            self._running = False
            self._call("stop")
            if isinstance(self._worker, threading.Thread):
                self._worker.join()
            else:
                self._worker.wait()

    def _call(self, command: str, argument: object = None) -> Any:
        with closing(http.client.HTTPConnection(urlsplit(self.endpoint).netloc, timeout=60)) as connection:
            connection.request("POST", _CONTROL + command, json.dumps(argument))
            return json.loads(connection.getresponse().read())

    def __enter__(self) -> FaultProxy:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def _listen(port: int) -> tuple[socket.socket, str]:
    listener = socket.create_server(("127.0.0.1", port), backlog=1024)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://127.0.0.1:{listener.getsockname()[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Count, delay and break requests to a loopback server.")
    parser.add_argument("upstream", help="such as http://127.0.0.1:9000")
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--delay", type=float, default=0.0, help="seconds added to every request")
    parser.add_argument("--rate", type=float, default=0.0, help="share of requests to break")
    parser.add_argument("--faults", nargs="+", default=FAULTS)
    parser.add_argument("--ignore", nargs="+", default=(), help="request headers to drop")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    upstream = options.pop("upstream")
    port = options.pop("port")
    relay = _Relay(upstream, Settings(**options))
    listener, endpoint = _listen(port)
    print(endpoint, flush=True)
    with suppress(KeyboardInterrupt):
        asyncio.run(relay.serve(listener))


if __name__ == "__main__":
    main()
