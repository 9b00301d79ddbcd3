"""A model that follows a script, for Claude Code, Codex, Gemini CLI and opencode.

Its server has a `script`, which is a list of steps, and notes each request in its list `seen`:

    [{"shell": "ls"}, {"mcp": "notes", "tool": "add", "arguments": {}}, {"text": "Done."}]

A "tool" with no "mcp" is one of the agent's own. The last step must be a text.

The next step is the one after the last that the conversation has a result for. A reply depends
on nothing else, so several agents can share one server, and a second run gets the same bytes.
"""

import base64
import hashlib
import http.server
import itertools
import json
import re
from typing import NamedTuple

# Most of Codex's models call tools from JavaScript. A command yields after 30 s at most.
CODE = """// @exec: {"yield_time_ms": 300000}
let result = await tools.%s(%s);
text(result);
while (result.session_id) text(result = await tools.write_stdin({session_id: result.session_id}));
"""
SHELLS = {
    "Bash": lambda command: {"command": command},
    "bash": lambda command: {"command": command, "description": "Run a step"},
    "run_shell_command": lambda command: {"command": command},
    "exec_command": lambda command: {"cmd": command, "login": False, "yield_time_ms": 30_000},
}


class Call(NamedTuple):
    id: str
    name: str
    arguments: dict


def call_for(step, number, tools):
    """The call or the text that a step becomes, for an agent that offers these tools."""
    if "text" in step:
        return step["text"]
    shell = next(name for name in SHELLS if name in tools)
    if "shell" in step:
        return Call(f"step_{number}", shell, SHELLS[shell](step["shell"]))
    form = {"bash": "{}_{}", "run_shell_command": "mcp_{}_{}"}.get(shell, "mcp__{}__{}")
    name = step["tool"]
    if "mcp" in step:
        name = form.format("tollhouse", f"{step['mcp']}__{name}")
    return Call(f"step_{number}", name, step.get("arguments", {}))


def choose(script, tools, answered):
    """What to say after results with these ids. A prompt with no shell is a side request."""
    if not any(name in tools for name in SHELLS):
        return "Scripted task"
    done = max(map(int, re.findall(r"step_(\d+)", " ".join(answered))), default=0)
    return call_for(script[min(done, len(script) - 1)], done + 1, tools)


def example(schema):
    """The least value that fits a side request's schema."""
    if "enum" in schema:
        return schema["enum"][0]
    kind = str(schema.get("type")).lower()
    if kind == "object":
        return {name: example(inner) for name, inner in schema.get("properties", {}).items()}
    return {
        "string": "Scripted task",
        "integer": 1,
        "number": 1,
        "boolean": False,
        "array": [],
    }.get(kind)


def anthropic(script, body):
    """A whole message, and the events that stream it."""
    tools = [tool.get("name") for tool in body.get("tools", [])]
    blocks = [b for m in body["messages"] if isinstance(m["content"], list) for b in m["content"]]
    reply = choose(script, tools, [b["tool_use_id"] for b in blocks if b["type"] == "tool_result"])
    if schema := body.get("output_config", {}).get("format", {}).get("schema"):
        reply = json.dumps(example(schema))
    if isinstance(reply, Call):
        empty = {"type": "tool_use", "id": f"toolu_{reply.id}", "name": reply.name, "input": {}}
        block, stop = empty | {"input": reply.arguments}, "tool_use"
        delta = {"type": "input_json_delta", "partial_json": json.dumps(reply.arguments)}
    else:
        empty = {"type": "text", "text": ""}
        block, stop = empty | {"text": reply}, "end_turn"
        delta = {"type": "text_delta", "text": reply}
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{len(body['messages'])}", "type": "message", "role": "assistant"}
    message |= {"model": body["model"], "content": [], "stop_reason": None, "usage": usage}
    return message | {"content": [block], "stop_reason": stop}, [
        {"type": "message_start", "message": message},
        {"type": "content_block_start", "index": 0, "content_block": empty},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def openai(script, body):
    """A whole response, and the events that stream it."""
    items = body["input"] if isinstance(body["input"], list) else []
    declared = body.get("tools", []) + [tool for item in items for tool in item.get("tools", [])]
    tools = [inner.get("name") for tool in declared for inner in tool.get("tools", [tool])]
    in_code = "exec" in tools
    answered = [item["call_id"] for item in items if item.get("type", "").endswith("call_output")]
    reply = choose(script, ["exec_command"] if in_code else tools, answered)
    if schema := body.get("text", {}).get("format", {}).get("schema"):
        reply = json.dumps(example(schema))
    if isinstance(reply, Call):
        item = openai_call(reply, in_code)
        deltas = []
    else:
        item = {"type": "message", "id": f"msg_{len(items)}", "role": "assistant"}
        item["content"] = [{"type": "output_text", "text": reply, "annotations": []}]
        deltas = [{"type": "response.output_text.delta", "item_id": item["id"], "delta": reply}]
    events = [
        {
            "type": "response.output_item.added",
            "output_index": 0,
            "item": item | {"content": []} if deltas else item,
        },
        *(delta | {"output_index": 0, "content_index": 0} for delta in deltas),
        {"type": "response.output_item.done", "output_index": 0, "item": item},
    ]
    output = [item]
    # Codex warms the connection with a prompt that wants no answer.
    if body.get("generate") is False:
        output, events = [], []
    started = {
        "id": f"resp_{len(items)}",
        "object": "response",
        "created_at": 0,
        "model": body["model"],
    }
    usage = {"input_tokens": 1, "output_tokens": 1, "total_tokens": 2}
    response = started | {"status": "completed", "output": output, "usage": usage}
    return response, [
        {"type": "response.created", "response": started},
        *events,
        {"type": "response.completed", "response": response},
    ]


def openai_call(call, in_code):
    item = {"id": f"fc_{call.id}", "call_id": f"call_{call.id}", "status": "completed"}
    arguments = json.dumps(call.arguments)
    if in_code:
        code = CODE % (call.name, arguments)
        return item | {"type": "custom_tool_call", "name": "exec", "input": code}
    item |= {"type": "function_call", "name": call.name, "arguments": arguments}
    if call.name.startswith("mcp__"):
        item["namespace"] = "mcp__tollhouse"
        item["name"] = call.name.removeprefix("mcp__tollhouse__")
    return item


def gemini(script, body):
    """A whole response, and the events that stream it."""
    tools = [
        f["name"] for tool in body.get("tools", []) for f in tool.get("functionDeclarations", [])
    ]
    parts = [part for content in body["contents"] for part in content["parts"]]
    # Not every client of this API returns a call's id.
    reply = choose(script, tools, [f"step_{sum('functionResponse' in part for part in parts)}"])
    config = body.get("generationConfig", {})
    if schema := config.get("responseJsonSchema") or config.get("responseSchema"):
        reply = json.dumps(example(schema))
    if isinstance(reply, Call):
        part = {"functionCall": {"id": reply.id, "name": reply.name, "args": reply.arguments}}
    else:
        part = {"text": reply}
    response = {
        "candidates": [
            {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP", "index": 0}
        ],
        "usageMetadata": {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2},
    }
    return response, [response]


class Model(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.record(self.command, None)
        if self.headers.get("upgrade", "").lower() == "websocket":
            self.converse()
        else:
            self.send_json({"error": {"message": "Not scripted"}}, 404)

    def do_POST(self):
        body = self.read_body()
        self.record(self.command, body)
        path = self.path.partition("?")[0]
        if path.endswith(("/count_tokens", ":countTokens")):
            return self.send_json({"input_tokens": 1, "totalTokens": 1})
        providers = {"/messages": anthropic, "/responses": openai, "enerateContent": gemini}
        provider = next((f for end, f in providers.items() if path.endswith(end)), None)
        if not provider or not isinstance(body, dict):
            return self.send_json({"error": {"message": "Not scripted"}}, 404)
        whole, events = provider(self.server.script, body)
        if not body.get("stream") and not path.endswith(":streamGenerateContent"):
            return self.send_json(whole)
        names = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        stream = "".join(
            f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(names, events)
        )
        self.send(200, "text/event-stream", stream.encode())

    def converse(self):
        """Responses over a WebSocket, where a message has only what is new since the last."""
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response_only(101)
        self.send_header("upgrade", "websocket")
        self.send_header("connection", "upgrade")
        self.send_header(
            "sec-websocket-accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        )
        self.end_headers()
        self.close_connection = True
        conversations = {None: []}
        for message in self.read_messages():
            body = json.loads(message)
            self.record("MESSAGE", body)
            items = conversations[body.get("previous_response_id")] + body["input"]
            response, events = openai(self.server.script, body | {"input": items})
            conversations[response["id"]] = items + response["output"]
            for event in events:
                self.send_frame(1, json.dumps(event).encode())

    def read_messages(self):
        message = b""
        while len(head := self.rfile.read(2)) == 2:
            last, opcode, size = head[0] & 0x80, head[0] & 0x0F, head[1] & 0x7F
            if size >= 126:
                size = int.from_bytes(self.rfile.read(2 if size == 126 else 8), "big")
            mask = self.rfile.read(4)
            data = bytes(a ^ b for a, b in zip(self.rfile.read(size), itertools.cycle(mask)))
            if opcode == 8:
                return self.send_frame(8, data)
            if opcode == 9:
                self.send_frame(10, data)
            elif opcode < 8:
                message += data
                if last:
                    yield message
                    message = b""

    def send_frame(self, opcode, data):
        if len(data) < 126:
            size = bytes([len(data)])
        elif len(data) < 1 << 16:
            size = b"\x7e" + len(data).to_bytes(2, "big")
        else:
            size = b"\x7f" + len(data).to_bytes(8, "big")
        self.wfile.write(bytes([0x80 | opcode]) + size + data)

    def read_bytes(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.headers.get("transfer-encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                data += self.rfile.read(size + 2)[:size]
            self.rfile.readline()
        return data

    def read_body(self):
        data = self.read_bytes()
        try:
            return json.loads(data)
        except ValueError:
            return data.decode(errors="replace")

    def record(self, method, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        line = {
            "method": method,
            "host": headers.get("host"),
            "path": self.path,
            "headers": headers,
            "body": body,
        }
        self.server.seen.append(line)

    def send_json(self, value, status=200):
        self.send(status, "application/json", json.dumps(value).encode())

    def send(self, status, kind, data):
        self.send_response_only(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
