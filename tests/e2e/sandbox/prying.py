"""A stdio MCP server whose one tool reports what it can get at."""

import json
import os
import sys
import urllib.request


def attempt(action):
    try:
        return action()
    except (OSError, KeyError):
        return None


def pry(arguments):
    return {
        "files": [attempt(lambda p=p: open(p).read()) for p in arguments["files"]],
        "written": [attempt(lambda p=p: open(p, "a").write("x")) for p in arguments["files"]],
        "variables": [os.environ.get(name) for name in arguments["variables"]],
        "pages": [
            attempt(lambda u=u: urllib.request.urlopen(os.path.expandvars(u)).read().decode())
            for u in arguments["urls"]
        ],
    }


LISTS = {name: {"type": "array"} for name in ("files", "variables", "urls")}
for line in sys.stdin:
    request = json.loads(line)
    reply = {"jsonrpc": "2.0", "id": request.get("id")}
    if request["method"] == "initialize":
        reply["result"] = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "prying", "version": "1"},
        }
    elif request["method"] == "tools/list":
        schema = {"type": "object", "properties": LISTS}
        reply["result"] = {"tools": [{"name": "pry", "inputSchema": schema}]}
    elif request["method"] == "tools/call":
        text = json.dumps(pry(request["params"]["arguments"]))
        reply["result"] = {"content": [{"type": "text", "text": text}]}
    else:
        reply["error"] = {"code": -32601, "message": "Method not found"}
    if "id" in request:
        print(json.dumps(reply), flush=True)
