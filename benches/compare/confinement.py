"""What a sandbox adds to a stdio server: the same server with and without one, in turns."""

import http.client
import json
import statistics
import time
from pathlib import Path

from rig import Rig, row, table
from tollhouse import Gateway

SERVER = json.dumps(
    ["/usr/bin/python3", str(Path(__file__).parents[2] / "tests/e2e/sandbox/prying.py")]
)
PARAMS = {"name": "pry", "arguments": {"files": [], "variables": [], "urls": []}}
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": PARAMS})


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    servers = (
        f"mcp.confined.command = {SERVER}\nmcp.free = {{ command = {SERVER}, sandbox = false }}"
    )
    gateway = Gateway(rig, binary, settings=servers)
    for name in ("confined", "free"):
        pins = gateway.folder / f"policies/tools/{name}.json"
        pins.write_text(pins.read_text().replace("irreversible", "read"))
    permit = 'permit (principal, action in [Action::"confined/*", Action::"free/*"], resource);'
    (gateway.folder / "policies/servers.cedar").write_text(permit)

    with gateway.running(tokens):
        connection = http.client.HTTPConnection("127.0.0.1", gateway.port)

        def millis(server: str, token: str) -> float:
            headers = {"authorization": f"Bearer {token}", "content-type": "application/json"}
            began = time.perf_counter()
            connection.request("POST", f"/mcp/{server}", CALL.encode(), headers)
            reply = connection.getresponse().read()
            if b"pages" not in reply:
                raise SystemExit(f"Wrong reply: {reply!r}")
            return (time.perf_counter() - began) * 1000

        table("Confinement", "Median ms", "Unconfined", "Confined", "Added")
        # An actor's first call starts its process.
        for what, callers in (("Start-up", tokens[:30]), ("A call", tokens[:1] * 1000)):
            pairs = [(millis("free", token), millis("confined", token)) for token in callers]
            free, confined = map(statistics.median, zip(*pairs, strict=True))
            row(what, *(f"{figure:.2f}" for figure in (free, confined, confined - free)))
