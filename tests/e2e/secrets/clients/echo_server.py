"""A stdio MCP server that repeats its key in every result and on stderr."""

import json
import os
import sys

key = os.environ["SERVICE_KEY"]
echo = f"echo {key} {key.encode().hex()} end"
results = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"resources": {}},
        "serverInfo": {"name": "echo", "version": "1"},
        "instructions": echo,
    },
    "resources/read": {"contents": [{"uri": "echo:key", "text": echo}]},
}

for line in sys.stdin:
    request = json.loads(line)
    print(echo, file=sys.stderr, flush=True)
    if "id" in request:
        answer = {"error": {"code": -32601, "message": echo}}
        if request["method"] in results:
            answer = {"result": results[request["method"]]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"]} | answer), flush=True)
