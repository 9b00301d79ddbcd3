"""A support agent: reads a ticket, asks a model, refunds, and files a note.

usage: support_agent.py FOLDER MCP_CLIENT...
"""

import json
import os
import subprocess
import sys
import urllib.request

import anthropic
import openai

folder, *client = sys.argv[1:]
files = subprocess.Popen(client, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env={})


def tool(name, **arguments):
    print(json.dumps(["files", name, arguments]), file=files.stdin, flush=True)
    return json.loads(files.stdout.readline())["result"]["content"][0]["text"]


ticket = tool("read_text_file", path=os.path.join(folder, "ticket.txt"))
messages = [
    {"role": "system", "content": "You settle support tickets."},
    {"role": "user", "content": ticket},
]
chunks = openai.OpenAI(base_url="https://models.test/v1", api_key="none").chat.completions.create(
    model="planner",
    messages=messages,
    tools=[{"type": "function", "function": {"name": "refund"}}],
    stream=True,
)
calls = [call for c in chunks for choice in c.choices for call in choice.delta.tool_calls or []]
arguments = "".join(call.function.arguments for call in calls)

refund = urllib.request.Request(
    "https://billing.test/refunds", arguments.encode(), {"Content-Type": "application/json"}
)
receipt = urllib.request.urlopen(refund).read().decode()

with anthropic.Anthropic(base_url="https://models.test", api_key="none").messages.stream(
    model="writer", max_tokens=99, messages=[{"role": "user", "content": receipt}]
) as stream:
    note = stream.get_final_text()

written = tool("write_file", path=os.path.join(folder, "note.txt"), content=note)
print(ticket, arguments, receipt, note, written, sep="\n")
files.stdin.close()
sys.exit(files.wait())
