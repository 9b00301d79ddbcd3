#!/usr/bin/env python3
"""Times the console with many pending holds, and checks a webhook through a minute's outage.

TOLLHOUSE_BIN names the binary. TOLLHOUSE_DATABASE may name an empty PostgreSQL database.
"""

import argparse
import base64
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

AGENTS = 10
SAMPLES = 30
OUTAGE_SECONDS = 60

POLICY = """
@id("all") permit (principal, action, resource);
@id("refund") @approval("approvers") @reason("Refunds need a person.")
forbid (principal, action, resource);
"""


@dataclass
class Gateway:
    command: list[str]
    agents: int
    console: int

    def cli(self, *args: str) -> str:
        return subprocess.check_output([*self.command, *args], text=True).strip()

    def hold(self, token: str, order: int) -> str:
        headers = {"Proxy-Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        url, body = f"http://billing.test/refunds/{order}", json.dumps({"amount": order})
        _, answer = send(self.agents, "POST", url, headers, body, expect=428)
        return str(json.loads(answer)["hold"])


def send(
    port: int,
    method: str,
    url: str,
    headers: dict[str, str],
    body: str | None = None,
    expect: int = 200,
) -> tuple[HTTPResponse, str]:
    connection = HTTPConnection("127.0.0.1", port, timeout=120)
    connection.request(method, url, body, headers)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    if response.status != expect:
        sys.exit(f"{method} {url} answered {response.status}: {text}")
    return response, text


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return int(server.getsockname()[1])


@contextmanager
def running(more_config: str) -> Iterator[Gateway]:
    with tempfile.TemporaryDirectory() as name:
        folder, agents, console = Path(name), free_port(), free_port()
        (folder / "policies").mkdir()
        (folder / "policies/bench.cedar").write_text(POLICY)
        database = 'database = "${TOLLHOUSE_DATABASE}"' if os.getenv("TOLLHOUSE_DATABASE") else ""
        (folder / "tollhouse.toml").write_text(f"""
            {database}
            listen = {{ agents = "127.0.0.1:{agents}", console = "127.0.0.1:{console}" }}
            egress.hosts."billing.test" = "127.0.0.1:{free_port()}"
            limits = {{ holds_per_actor = 100000, holds_per_agent = 100000, commit = "60s" }}
            approval.wait = "0s"
            {more_config}
        """)
        command = [os.environ["TOLLHOUSE_BIN"], "--config", str(folder / "tollhouse.toml")]
        quiet = {**os.environ, "TOLLHOUSE_LOG": "error"}
        with subprocess.Popen([*command, "serve"], stdout=subprocess.PIPE, env=quiet) as serve:
            try:
                if not any(b"is ready" in line for line in serve.stdout or ()):
                    sys.exit("the gateway did not start")
                yield Gateway(command, agents, console)
            finally:
                serve.terminate()


def time_pages(count: int) -> None:
    with running("") as gateway:
        tokens = [gateway.cli("token", "--agent", f"agent-{n}") for n in range(AGENTS)]
        with ThreadPoolExecutor(4) as pool:
            holds = list(pool.map(lambda n: gateway.hold(tokens[n % AGENTS], n), range(count)))

        link = "/welcome/" + gateway.cli("users", "add", "approver").rsplit("/", 1)[1]
        form = {
            "Sec-Fetch-Site": "same-origin",
            "Content-Type": "application/x-www-form-urlencoded",
        }
        entered, _ = send(gateway.console, "POST", link, form, "password=for+the+benchmark", 303)
        session = {"Cookie": entered.headers["Set-Cookie"].split(";")[0]}
        _, first = send(gateway.console, "GET", "/", session)
        if f'data-total="{count:,}"' not in first:
            sys.exit("the queue does not have every hold")
        version = first.split('data-version="')[1].split('"')[0]

        print(f"{count:,} pending holds, {SAMPLES} loads of each page, in milliseconds")
        for label, path, status in [
            ("first page", "/", 200),
            ("a page near the end", f"/?after={holds[-min(count, 100)]}", 200),
            ("one agent's page", "/?agent=agent-7", 200),
            ("live check, no change", f"/queue/rows?version={version}", 204),
            ("a hold's page", f"/holds/{holds[-1]}", 200),
        ]:
            times = []
            for _ in range(SAMPLES):
                began = time.perf_counter()
                send(gateway.console, "GET", path, session, expect=status)
                times.append((time.perf_counter() - began) * 1000)
            print(f"{label:24}median {statistics.median(times):6.1f}   slowest {max(times):6.1f}")


def outlast_outage() -> None:
    port, received = free_port(), set()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            received.add((event["type"], event["data"]["id"]))
            self.send_response_only(204)
            self.end_headers()

    secret = base64.b64encode(os.urandom(32)).decode()
    hook = f'approval.notify.hook = {{ url = "http://127.0.0.1:{port}", secret = "{secret}" }}'
    with running(hook) as gateway:
        token, due = gateway.cli("token", "--agent", "agent"), set[tuple[str, str]]()
        returns = time.monotonic() + OUTAGE_SECONDS
        while time.monotonic() < returns:
            hold = gateway.hold(token, len(due))
            gateway.cli("approvals", "approve", hold)
            due |= {("hold.pending", hold), ("hold.approved", hold)}
            time.sleep(1)
        server = HTTPServer(("127.0.0.1", port), Receiver)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        while not due <= received and time.monotonic() < returns + 180:
            time.sleep(0.2)
        print(
            f"{len(due & received)} of {len(due)} events from a {OUTAGE_SECONDS} s outage arrived",
            end=" ",
        )
        print(f"within {time.monotonic() - returns:.0f} s of its end")
        sys.exit(not due <= received)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["pages", "outage"])
    parser.add_argument("--holds", type=int, default=10_000)
    asked = parser.parse_args()
    if "TOLLHOUSE_BIN" not in os.environ:
        parser.error("set TOLLHOUSE_BIN to a release build of tollhouse")
    if asked.part == "pages":
        time_pages(asked.holds)
    else:
        outlast_outage()
