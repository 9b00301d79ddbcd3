"""Measures Tollhouse beside other proxies, and prints Markdown tables."""

import argparse
import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import activity
import authoring
import cloud
import commands
import confinement
import fairness
import history
import holds
import masking
import pages
import peers
import prompts
import runs
import servers
from cases import BULK_BYTES, Cases, request
from rig import LOAD_CORE, Process, Result, Rig, row, table
from tollhouse import Gateway

CASES = {
    "MCP call": Cases.mcp,
    "Reverse route": Cases.route,
    "Intercepted HTTPS": Cases.intercepted,
    "New tunnel each call": Cases.new_tunnel,
    "SSE, 20 events": Cases.events,
}
FIXED_RATE = 500
MANY = 10_000


class Bench:
    def __init__(self, rig: Rig, options: argparse.Namespace) -> None:
        self.rig, self.options = rig, options
        self.tokens = self.gateway().mint()

    def gateway(self, policies: int = 100, postgres: bool = False, settings: str = "") -> Gateway:
        database = self.options.postgres if postgres else None
        return Gateway(self.rig, self.options.tollhouse, policies, database, settings)

    def peers(self) -> None:
        rig, tokens = self.rig, self.tokens
        lite, full = self.gateway(), self.gateway(postgres=True)
        runs: list[tuple[str, AbstractContextManager[tuple[Process, Cases]], Gateway | None]] = [
            ("nginx", peers.nginx(rig, tokens), None),
            ("Squid", peers.squid(rig, tokens), None),
            ("Squid, tuned", peers.squid(rig, tokens, tuned=True), None),
            ("Tollhouse, SQLite", lite.running(tokens), lite),
            ("Tollhouse, PostgreSQL", full.running(tokens), full),
            ("mitmproxy", peers.mitmproxy(rig, tokens), None),
        ]
        if binary := self.options.agentgateway:
            runs.append(("agentgateway", peers.agentgateway(rig, tokens, binary), None))
        columns = ("Calls/s", "CPU µs a call", f"p50 µs at {FIXED_RATE}/s", "p99 µs")
        table("Calls", "Proxy and case", *columns)
        summary = []
        for name, running, gateway in runs:
            with running as (process, cases):
                figures = self.through(name, process, cases, gateway)
            stored: object = ""
            if gateway:
                gateway.check_log()
                stored = gateway.stored_bytes() / gateway.calls
            summary.append((name, *figures, stored))
        columns = ("Median µs, 1 connection", "Bulk MB/s", "Memory MB", "Stored bytes a call")
        table("Latency, transfer and size", "Proxy", *columns)
        direct = Process(os.getpid(), rig.http_port)
        row("No proxy", rig.measure(direct, Cases(rig, tokens, "").mcp(), 1).p50, "", "", "")
        for figures_of_one in summary:
            row(*figures_of_one)
        print(f"\nOne fdatasync of 4 KiB: median {self.sync_micros():.0f} µs.")

    def through(
        self, name: str, process: Process, cases: Cases, gateway: Gateway | None
    ) -> tuple[float, float, float]:
        done: list[Result] = []
        for case, make in CASES.items():
            # To a plain proxy the first two are one case, and most cannot intercept.
            if not gateway and make is Cases.route:
                continue
            if not cases.root and make in (Cases.intercepted, Cases.new_tunnel):
                continue
            plan = make(cases)
            warm = self.rig.measure(process, plan, seconds=1)
            most = self.rig.measure(process, plan)
            done += [warm, most]
            times: tuple[object, object] = ("", "")
            if most.rate > FIXED_RATE * 1.2:
                done.append(self.rig.measure(process, plan, 16, FIXED_RATE, self.rig.seconds / 2))
                times = (done[-1].p50, done[-1].p99)
            row(f"{name}: {case}", most.rate, most.cpu_micros, *times)
        alone = self.rig.measure(process, cases.mcp(), 1, seconds=self.rig.seconds / 2)
        bulk = self.rig.measure(process, cases.bulk(), 1, seconds=self.rig.seconds / 2)
        if gateway:
            gateway.calls += sum(result.calls for result in (*done, alone, bulk))
        return alone.p50, bulk.rate * BULK_BYTES / 1e6, process.megabytes()

    def sync_micros(self) -> float:
        with (self.rig.folder / "sync").open("wb", buffering=0) as file:
            file.write(bytes(4096 * 500))
            os.fsync(file.fileno())
            times = []
            for page in range(500):
                began = time.perf_counter()
                os.pwrite(file.fileno(), b"x" * 4096, page * 4096)
                os.fdatasync(file.fileno())
                times.append(time.perf_counter() - began)
        return statistics.median(times) * 1e6

    def rate(self, gateway: Gateway, records: int = 0) -> float:
        """Of MCP calls, once the store holds so many records, two to a call."""
        with gateway.running(self.tokens) as (process, cases):
            while not gateway.calls or gateway.calls * 2 < records:
                gateway.calls += self.rig.measure(process, cases.mcp(), seconds=1).calls
            result = self.rig.measure(process, cases.mcp())
        gateway.calls += result.calls
        gateway.check_log()
        return result.rate

    def scale(self) -> None:
        table("Scale", "MCP calls", "Calls/s")
        row("10 policies", self.rate(self.gateway(10)))
        row("10,000 policies", self.rate(self.gateway(MANY)))
        row("An empty store", self.rate(self.gateway()))
        row("1,000,000 records", self.rate(self.gateway(), 1_000_000))

    def memory(self) -> None:
        table("Memory", "", "Measured")
        gateway = self.gateway(settings='approval.wait = "10m"')
        with gateway.running(self.tokens) as (process, cases):
            row("Ready after, ms", gateway.ready_after * 1000)
            time.sleep(3)
            idle = process.megabytes()
            row("Idle, MB", idle)
            stay = {"stay": {"answered": True}}
            with self.rig.client(process, cases.intercepted(), MANY, stay):
                row("10,000 idle tunnels, KB each", (process.megabytes() - idle) * 1000 / MANY)
        with gateway.running(self.tokens) as (process, cases):
            bearers = [f"authorization: Bearer {token}\r\n" for token in self.tokens] * 10
            calls = [request(f"DELETE /route/api/{n}", "gateway", b) for n, b in enumerate(bearers)]
            plan = {"requests": calls, "expect": ["", 0]}
            with self.rig.client(process, plan, MANY, {"stay": {"answered": False}}):
                deadline = time.monotonic() + 120
                while f"tollhouse_holds_pending {MANY}" not in gateway.get("/metrics"):
                    if time.monotonic() > deadline:
                        raise SystemExit("Not every call was held.")
                    time.sleep(0.5)
                row("10,000 waiting calls, KB each", (process.megabytes() - idle) * 1000 / MANY)

    def sandbox(self) -> None:
        confinement.measure(self.rig, self.options.tollhouse, self.tokens)
        runs.measure(self.rig, self.options.tollhouse, self.tokens)

    def prompts(self) -> None:
        prompts.measure(self.rig, self.options.tollhouse, self.tokens)

    def history(self) -> None:
        history.measure(self.rig, self.options.tollhouse, self.tokens, self.options.postgres)

    def budgets(self) -> None:
        history.budgets(self.rig, self.options.tollhouse, self.tokens, self.options.postgres)

    def labels(self) -> None:
        history.new_labels(self.rig, self.options.tollhouse, self.tokens, self.options.postgres)

    def holds(self) -> None:
        holds.measure(self.rig, self.options.tollhouse, self.tokens, self.options.postgres)

    def masking(self) -> None:
        masking.measure(self.rig, self.options.tollhouse, self.tokens)

    def commands(self) -> None:
        commands.measure(self.rig, self.options.tollhouse, self.tokens)

    def pages(self) -> None:
        pages.measure(self.rig, self.options.tollhouse, self.tokens)

    def activity(self) -> None:
        activity.measure(self.rig, self.options.tollhouse, self.options.postgres)

    def servers(self) -> None:
        servers.measure(self.rig, self.options.tollhouse, self.tokens)

    def authoring(self) -> None:
        authoring.measure(self.rig, self.options.tollhouse, self.tokens, self.options.openapi)

    def cloud(self) -> None:
        cloud.measure(self.rig, self.options.tollhouse, self.tokens)

    def actors(self) -> None:
        history.many_actors(self.rig, self.options.tollhouse, self.tokens)

    def fairness(self) -> None:
        fairness.measure(self.rig, self.options.tollhouse, self.tokens, self.options.minutes)

    def soak(self) -> None:
        table("Soak, 1,000 MCP calls a second", "Minute", "Memory MB")
        gateway = self.gateway()
        with gateway.running(self.tokens) as (process, cases):
            for minute in range(1, 11):
                gateway.calls += self.rig.measure(process, cases.mcp(), 64, 1000, 60).calls
                row(minute, f"{process.megabytes():.1f}")
        gateway.check_log()


PARTS: dict[str, Callable[[Bench], None]] = {
    part.__name__: part
    for part in (
        Bench.peers,
        Bench.prompts,
        Bench.history,
        Bench.budgets,
        Bench.labels,
        Bench.holds,
        Bench.masking,
        Bench.commands,
        Bench.pages,
        Bench.activity,
        Bench.servers,
        Bench.authoring,
        Bench.cloud,
        Bench.actors,
        Bench.scale,
        Bench.memory,
        Bench.sandbox,
        Bench.fairness,
        Bench.soak,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="benches/run", description=__doc__)
    for given in ("tollhouse", "load", "postgres", "scratch"):
        parser.add_argument(f"--{given}", required=True, help=argparse.SUPPRESS)
    parser.add_argument("--agentgateway", metavar="BINARY", help="measure this peer too")
    parser.add_argument("--openapi", type=Path, nargs="+", default=[], help="JSON files to import")
    parser.add_argument("--seconds", type=float, default=4, help="the length of one measurement")
    parser.add_argument("--minutes", type=float, default=10, help="the length of `fairness`")
    parser.add_argument("--only", action="append", choices=PARTS, help="default: every part")
    options = parser.parse_args()

    os.sched_setaffinity(0, {LOAD_CORE})
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # Not under /tmp, which may be in memory and sync nothing.
    with (
        tempfile.TemporaryDirectory(dir=options.scratch) as folder,
        subprocess.Popen([options.load, "serve", folder], stdout=subprocess.PIPE) as upstream,
    ):
        try:
            assert upstream.stdout
            http, https = map(int, upstream.stdout.readline().split())
            bench = Bench(Rig(Path(folder), options.load, options.seconds, http, https), options)
            for part in options.only or PARTS:
                PARTS[part](bench)
        finally:
            upstream.terminate()


if __name__ == "__main__":
    main()
