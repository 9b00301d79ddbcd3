"""Conversations under a model's pack, each sent again with a new last turn, beside nginx."""

import json
import sysconfig
from itertools import cycle
from pathlib import Path

import peers
from cases import request
from rig import Plan, Result, Rig, row, table
from tollhouse import Gateway

SIZES = (9_000, 90_000, 900_000, 7_000_000)
ACTORS = 8
LAST_TURN = 2000


def conversation(size: int) -> str:
    """A coding agent that reads Python's standard library, 6,000 characters at a time."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    texts = (file.read_text(errors="replace") for file in files)
    pieces = [text[at : at + 6000] for text in texts for at in range(0, len(text), 6000)]
    messages: list[object] = []
    length = LAST_TURN
    for n, piece in enumerate(cycle(pieces)):
        if length >= size:
            break
        use = {"type": "tool_use", "id": f"toolu_{n}", "name": "read", "input": {"part": n}}
        said = [{"type": "text", "text": "I will read the next part."}, use]
        result = {"type": "tool_result", "tool_use_id": f"toolu_{n}", "content": piece}
        messages += [{"role": "assistant", "content": said}, {"role": "user", "content": [result]}]
        length += len(json.dumps(messages[-2:]))
    messages.append({"role": "user", "content": "x" * (LAST_TURN + 20)})
    tools = [{"name": f"tool_{n}", "input_schema": {"type": "object"}} for n in range(20)]
    return json.dumps({"model": "m", "stream": True, "tools": tools, "messages": messages})


def plan(base: str, tokens: list[str], body: str) -> Plan:
    bearers = (f"authorization: Bearer {token}\r\n" for token in tokens[:ACTORS])
    requests = [request(f"POST {base}/v1/messages", "localhost", it, body) for it in bearers]
    return {"requests": requests, "fresh": LAST_TURN, "expect": ["event 20", 0]}


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    def through_tollhouse(body: str, every_core: bool) -> tuple[Result, float]:
        gateway = Gateway(rig, binary)
        gateway.add_model()
        with gateway.running(tokens, every_core) as (process, _):
            calls = plan("/route/model", tokens, body)
            first = rig.measure(process, calls, ACTORS, seconds=1)
            result = rig.measure(process, calls, ACTORS)
        return result, gateway.stored_bytes() / (first.calls + result.calls)

    columns = ("nginx CPU µs", "Tollhouse CPU µs", "Ratio", "Calls/s", "Stored bytes a call")
    table("Prompts", "Bytes", *columns, "CPU µs on two cores", "Calls/s on two cores")
    for size in SIZES:
        body = conversation(size)
        with peers.nginx(rig, tokens) as (process, _):
            plain = rig.measure(process, plan("", tokens, body), ACTORS).cpu_micros
        (one, stored), (two, _) = through_tollhouse(body, False), through_tollhouse(body, True)
        ratio = f"{one.cpu_micros / plain:.1f}"
        row(size, plain, one.cpu_micros, ratio, one.rate, stored, two.cpu_micros, two.rate)
