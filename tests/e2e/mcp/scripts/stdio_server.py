"""A legacy stdio server with bad manners. Each process notes its id in the file `started`."""

import json
import os
import signal
import sys
import time


def send(message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def say(request, text):
    send({"id": request["id"], "result": {"content": [{"type": "text", "text": str(text)}]}})


def call(request, waiting):
    match request["params"]["name"]:
        case "pid":
            say(request, os.getpid())
        case "env":
            print("token", os.environ.get("API_TOKEN"), file=sys.stderr, flush=True)
            say(request, json.dumps(dict(os.environ)))
        case "garble":
            print(
                f'{{"jsonrpc":"2.0","id":{request["id"]},"result":{{}},"Result":{{}}}}', flush=True
            )
        case "crash":
            sys.exit(3)
        case "pair":
            # Two calls are answered together, and the later one first.
            waiting.append(request)
            while len(waiting) == 2 or (waiting and waiting[-1] is not request):
                held = waiting.pop()
                note = held["params"]["arguments"]["note"]
                token = held["params"]["_meta"]["progressToken"]
                progress = {"progressToken": token, "progress": 1, "message": note}
                send({"method": "notifications/progress", "params": progress})
                say(held, note)


def main():
    with open("started", "a") as started:
        print(os.getpid(), file=started)
    if os.path.exists("broken"):
        sys.exit(1)
    stubborn = os.path.exists("stubborn")
    if stubborn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    print('Welcome!\n\n{"level": "info", "msg": "ready"}', flush=True)
    print("x" * (1 << 20), file=sys.stderr, flush=True)
    schema = {"type": "object", "properties": {"note": {}}}
    names = ["pid", "env", "garble", "crash", "pair"]
    tools = [{"name": name, "inputSchema": schema} for name in names]
    waiting = []
    for line in sys.stdin:
        request = json.loads(line)
        match request.get("method") if "id" in request else None:
            case None:
                pass
            case "initialize":
                greeting = {
                    "protocolVersion": request["params"]["protocolVersion"],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "rude", "version": "1"},
                }
                send({"id": request["id"], "result": greeting})
            case "tools/list":
                send({"id": request["id"], "result": {"tools": tools}})
            case "tools/call":
                call(request, waiting)
            case _:
                send({"id": request["id"], "error": {"code": -32601, "message": "Unknown."}})
    if stubborn:
        time.sleep(600)


main()
