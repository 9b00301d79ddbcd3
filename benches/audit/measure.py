"""Measures reading and verifying a large log. Run it through benches/audit/run."""

import argparse
import asyncio
import http.client
import json
import os
import pty
import re
import statistics
import subprocess
import sys
import tempfile
import termios
import time
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONNECTIONS = 64
BODY = json.dumps({"order": "ORD-48213", "note": "A small call, as most are. " * 4}).encode()
REPLY = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s" % (
    len(BODY),
    BODY,
)


class Site:
    """A gateway's folder."""

    def __init__(self, binary: str, folder: Path, postgres: str | None, upstream: int) -> None:
        self.command = [binary, "--config", str(folder / "tollhouse.toml")]
        (folder / "policies").mkdir()
        (folder / "policies/all.cedar").write_text('@id("all") permit(principal,action,resource);')
        (folder / "tollhouse.toml").write_text(
            (f'database = "{postgres}"\n' if postgres else "")
            + 'listen = { agents = "127.0.0.1:0", console = "127.0.0.1:0" }\n'
            + f'route.api.url = "http://127.0.0.1:{upstream}"\n'
            + 'limits = { commit = "60s", rate = 100000 }\n'
        )

    def run(self, *args: str) -> str:
        return subprocess.check_output([*self.command, *args], text=True).strip()

    @contextmanager
    def serving(self) -> Iterator[tuple[int, int]]:
        """Gives the ports for agents and for the console."""
        with subprocess.Popen([*self.command, "serve"], stdout=subprocess.PIPE, text=True) as serve:
            try:
                said = ""
                for line in serve.stdout or ():
                    said += line
                    if "is ready" in line:
                        break
                agents, console = re.findall(r"127\.0\.0\.1:(\d+)", said)[:2]
                yield int(agents), int(console)
            finally:
                serve.terminate()


async def read_message(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)content-length: (\d+)", head)
    return head + await reader.readexactly(int(length[1]) if length else 0)


async def upstream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(asyncio.IncompleteReadError, asyncio.CancelledError, ConnectionError):
        while await read_message(reader):
            writer.write(REPLY)
    writer.close()


async def fill(port: int, tokens: list[str], calls: range) -> None:
    """Each call leaves two records, and the actors take turns."""
    numbers = iter(calls)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number in numbers:
            head = (
                f"POST /route/api/orders/{number} HTTP/1.1\r\nhost: gateway\r\n"
                f"authorization: Bearer {tokens[number % len(tokens)]}\r\n"
                f"content-type: application/json\r\ncontent-length: {len(BODY)}\r\n\r\n"
            )
            writer.write(head.encode() + BODY)
            reply = await read_message(reader)
            assert reply.startswith(b"HTTP/1.1 200") and reply.endswith(BODY), reply
            if number % 25_000 == 0:
                print(f"Filling: {number * 2:,} records", file=sys.stderr)
        writer.close()

    await asyncio.gather(*(client() for _ in range(CONNECTIONS)))


def first_pages(site: Site, port: int, actors: list[str], auditor: str) -> list[float]:
    """Milliseconds for each actor's page in the console, with the record of its reading."""
    link = urllib.parse.urlsplit(site.run("users", "add", auditor, "--role", "auditor"))
    console = http.client.HTTPConnection("127.0.0.1", port)
    headers = {
        "origin": f"http://127.0.0.1:{port}",
        "content-type": "application/x-www-form-urlencoded",
    }
    console.request("POST", link.path, f"password={os.urandom(16).hex()}", headers)
    welcome = console.getresponse()
    assert welcome.status == 303, welcome.read()
    welcome.read()
    cookie = {"cookie": welcome.headers["set-cookie"].split(";")[0]}
    times = []
    for actor in actors:
        began = time.perf_counter()
        console.request("GET", f"/audit/actors/{actor}", headers=cookie)
        page = console.getresponse().read()
        times.append((time.perf_counter() - began) * 1000)
        assert page.count(b" data-row") >= 50, page
    return times


def verify(site: Site) -> tuple[int, float, float, bool]:
    """Records, seconds, peak megabytes, and whether a terminal was shown progress."""
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    began = time.perf_counter()
    with subprocess.Popen(
        [*site.command, "audit", "verify", "--json"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(terminal)
        drawn = b""
        with suppress(OSError):
            while more := os.read(screen, 65536):
                drawn += more
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        said = b"".join(process.stdout or ())
    os.close(screen)
    assert status == 0, said + drawn
    return json.loads(said)["records"], seconds, usage.ru_maxrss / 1024, b"records," in drawn


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tollhouse", required=True)
    parser.add_argument("--scratch", required=True)
    parser.add_argument("--postgres")
    parser.add_argument("records", type=int, nargs="*", default=[100_000, 1_000_000])
    args = parser.parse_args()
    sizes = sorted(args.records)
    actors = [f"worker-{number}" for number in range(min(1000, sizes[0] // 100))]
    server = await asyncio.start_server(upstream, "127.0.0.1", 0)
    rows = [
        "| Store | Records | Page, median | Slowest | Verified a second | Memory | Progress |",
        "|---|--:|--:|--:|--:|--:|---|",
    ]
    with tempfile.TemporaryDirectory(prefix="audit-", dir=args.scratch) as folder:
        site = Site(args.tollhouse, Path(folder), args.postgres, server.sockets[0].getsockname()[1])
        tokens = [site.run("token", "--agent", "worker", "--actor", actor) for actor in actors]
        for before, size in zip([0, *sizes], sizes, strict=False):
            with site.serving() as (agents, _):
                await fill(agents, tokens, range(before // 2, size // 2))
            with site.serving() as (_, console):
                pages = first_pages(site, console, actors[::20], f"auditor-{size}")
            records, seconds, megabytes, progress = verify(site)
            assert records >= size, records
            rows.append(
                f"| {'PostgreSQL' if args.postgres else 'SQLite'} | {size:,}"
                f" | {statistics.median(pages):.0f} ms | {max(pages):.0f} ms"
                f" | {records / seconds:,.0f} | {megabytes:.0f} MB | {'yes' if progress else 'no'} |"
            )
    print(*rows, sep="\n")


asyncio.run(main())
