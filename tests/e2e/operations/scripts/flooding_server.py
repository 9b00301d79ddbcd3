"""A stdio MCP server that stops reading, or that sends far more than its client reads."""

import json
import sys
import time
from pathlib import Path

SCHEMA = {"type": "object", "properties": {"mode": {}, "pad": {}, "v": {"type": "array"}}}
TOOL = {"name": "do", "annotations": {"readOnlyHint": True}, "inputSchema": SCHEMA}
INFO = {"name": "flooding", "version": "1"}
RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": INFO,
    },
    "tools/list": {"tools": [TOOL]},
    "tools/call": {"content": []},
}


def send(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


for line in sys.stdin:
    request = json.loads(line)
    mode = request.get("params", {}).get("arguments", {}).get("mode")
    if mode == "flood":
        for count in range(1, 41):
            send(method="notifications/message", params={"level": "info", "data": "x " * (2 << 20)})
            Path("sent").write_text(str(count))
    if mode == "deaf":
        Path("deaf").touch()
        time.sleep(600)
    if request["method"] in RESULTS:
        send(id=request["id"], result=RESULTS[request["method"]])
    elif "id" in request:
        send(id=request["id"], error={"code": -32601, "message": "Method not found"})
