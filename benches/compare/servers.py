"""Fifty MCP servers with a hundred tools each, behind /mcp."""

import json
import statistics
import time
import urllib.request
from typing import Any

from cases import CALL, SHIPPED, Cases
from rig import Process, Rig, row, table
from tollhouse import Gateway

SERVERS = 50
ROUNDS = 7
PERMIT = '@id("servers") permit (principal in Group::"support", action, resource is Server);'


def post(process: Process, token: str, path: str, method: str, **params: object) -> Any:
    message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
    headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
    url = f"http://127.0.0.1:{process.port}{path}"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return direct.open(urllib.request.Request(url, json.dumps(message).encode(), headers)).read()


def timed(process: Process, token: str, path: str, method: str, **params: object) -> float:
    began = time.monotonic()
    reply = post(process, token, path, method, **params)
    took = time.monotonic() - began
    assert b"inputSchema" in reply, reply[:500]
    return took * 1000


def lists(process: Process, tokens: list[str]) -> None:
    table("Fifty servers, 5,000 tools", "Request", "ms")
    row("The first list after the rules load", timed(process, tokens[0], "/mcp", "tools/list"))
    for name, users in [("an agent's first", tokens[1:20]), ("a later one", tokens[:1] * 19)]:
        times = [timed(process, token, "/mcp", "tools/list") for token in users]
        row(f"A list, {name}", f"{statistics.median(times):.1f}")
    search = {"name": "tollhouse_search", "arguments": {"query": "orders of kind 7"}}
    times = [timed(process, tokens[0], "/mcp", "tools/call", **search) for _ in range(19)]
    row("A search", f"{statistics.median(times):.1f}")
    before = process.cpu_seconds()
    for number, token in enumerate(tokens):
        call = {"name": f"s{number % SERVERS}__find_order", "arguments": {"order": "1"}}
        assert b"has shipped" in post(process, token, "/mcp", "tools/call", **call)
    each = (process.cpu_seconds() - before) * 1000 / len(tokens)
    row("A new actor's first call, CPU", f"{each:.2f}")


def calls(rig: Rig, process: Process, cases: Cases) -> None:
    """The two addresses take turns, since the machine's speed drifts."""
    table("A call at each address", "Arguments", "/mcp/<name>, CPU µs", "/mcp", "Median ratio")
    for name, order in [("Small", "123"), ("256 KiB", "a line of text " * 17476)]:
        body = CALL.replace("123", order)
        few = Cases(rig, cases.tokens[:64], "")
        own = few.plain("POST /mcp/s0", SHIPPED, body)
        merged = few.plain("POST /mcp", SHIPPED, body.replace("find_order", "s0__find_order"))
        turns = [
            [
                rig.measure(process, plan, seconds=rig.seconds / 4).cpu_micros
                for plan in (own, merged)
            ]
            for _ in range(ROUNDS)
        ]
        ratio = statistics.median(second / first for first, second in turns)
        row(name, *map(statistics.median, zip(*turns, strict=True)), f"{ratio:.3f}")


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    url = f"http://localhost:{rig.http_port}/many"
    servers = "".join(f'mcp.s{number}.url = "{url}/{number}"\n' for number in range(SERVERS))
    gateway = Gateway(rig, binary, settings=servers)
    (gateway.folder / "policies/servers.cedar").write_text(PERMIT)
    with gateway.running(tokens) as (process, cases):
        lists(process, tokens)
        calls(rig, process, cases)
