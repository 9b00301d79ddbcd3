"""A stdio MCP server with the tool `pay`, which a test steers through files.

It appends a line to `heard` when it starts, and each message that it is sent.

behaviour   how `pay` is answered: Answer, StaySilent or NeverFinish
down        while this exists, the server exits
stalled     while this exists, the server answers nothing
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

PAY = {"name": "pay", "inputSchema": {"type": "object", "properties": {"note": {}}}}
PAID = {"content": [{"type": "text", "text": "paid"}]}


def note(message):
    with open("heard", "a") as heard:
        heard.write(json.dumps(message) + "\n")


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def exit_if_down():
    if Path("down").exists():
        os._exit(1)


def watch():
    while True:
        exit_if_down()
        time.sleep(0.02)


def pay(request):
    params = request["params"]
    behaviour = Path("behaviour").read_text()
    if params["arguments"].get("note") == "ping me":
        send({"id": "server-ping", "method": "ping"})
        note(json.loads(sys.stdin.readline()))
    if behaviour == "Answer":
        send({"id": request["id"], "result": PAID})
    elif behaviour == "NeverFinish":
        token = params["_meta"]["progressToken"]
        progress = {"progressToken": token, "progress": 1, "message": "halfway"}
        send({"method": "notifications/progress", "params": progress})


def result(method, params):
    match method:
        case "initialize":
            return {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}, "prompts": {}, "resources": {}, "logging": {}},
                "serverInfo": {"name": "bank", "version": "1"},
            }
        case "tools/list":
            return {"tools": [PAY]}
        case "prompts/list" if "cursor" in params:
            return {"prompts": [{"name": "second"}]}
        case "prompts/list":
            return {"prompts": [{"name": "first"}], "nextCursor": "page-2"}
        case "resources/list":
            return {"resources": []}
        case "resources/templates/list":
            return {"resourceTemplates": []}
        case "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe":
            return {}
    return None


def main():
    note({"started": os.getpid()})
    threading.Thread(target=watch, daemon=True).start()
    while line := sys.stdin.readline():
        exit_if_down()
        message = json.loads(line)
        note(message)
        if "id" not in message or "method" not in message or Path("stalled").exists():
            continue
        if message["method"] == "tools/call":
            pay(message)
        elif (answer := result(message["method"], message.get("params") or {})) is not None:
            send({"id": message["id"], "result": answer})
        else:
            send({"id": message["id"], "error": {"code": -32601, "message": "Unknown."}})


main()
