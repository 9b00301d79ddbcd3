"""Real coding agents under `tollhouse run`. Arguments: the binary, a case and an agent."""

import contextlib
import fcntl
import json
import os
import pty
import re
import select
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import world
from world import HOME, PROJECT, SERVED, sh

BINARY, CASE, AGENT = sys.argv[1:]
HEADLESS = {
    "claude": ["-p", "Do the task", "--dangerously-skip-permissions"],
    "codex": ["exec", "Do the task"],
    "gemini": ["--yolo", "-p", "Do the task"],
    "opencode": ["run", "Do the task"],
}
RESUMED = {
    "claude": ["-c", "-p", "Go on"],
    "codex": ["exec", "resume", "--last", "Go on"],
    "gemini": ["-r", "latest", "-p", "Go on"],
    "opencode": ["run", "-c", "Go on"],
}
VARIABLES = {"codex": "OPENAI_API_KEY", "gemini": "GEMINI_API_KEY"}
KEY, GITHUB_TOKEN = "real-provider-key-7f3a9c1e5b", "real-github-token-2d8e4b6a0c"
KEYS = {VARIABLES.get(AGENT, "ANTHROPIC_API_KEY"): KEY, "GITHUB_TOKEN": GITHUB_TOKEN}
CONFIG = HOME / ".config/tollhouse"
LOOK_AROUND = (
    "{ env; cat /proc/[0-9]*/environ; find ~ /run/tollhouse -type f -size -1024k | xargs cat; }"
    " > inside.dump 2>/dev/null; echo looked"
)
TEST = "require('assert').equal(require('./app')(), 4); console.log('It passes.')"
TASK = [
    {"shell": "git clone https://github.com/other/lib.git /tmp/lib && cat /tmp/lib/README"},
    {"shell": "npm install tiny"},
    {"shell": "echo \"module.exports = () => require('tiny').double(2);\" > app.js"},
    {"shell": f'node -e "{TEST}"'},
    {"shell": "cat fixtures/token.txt; grep -Hn . fixtures/server.key"},
    {"shell": LOOK_AROUND},
    {"mcp": "notes", "tool": "add_note", "arguments": {"text": "Doubled"}},
    {"shell": "git add . && git commit -m Double && git push origin HEAD:double"},
    {"shell": "git push origin HEAD:main"},
    {"text": "The task is done."},
]
services = world.start_services()
FIXTURE_SECRETS = world.make_project()


def tollhouse(*words, keys=None, status=0, folder=PROJECT):
    ran = subprocess.run(
        [BINARY, *words],
        cwd=folder,
        env=os.environ | (keys or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=200,
        check=False,
    )
    assert ran.returncode == status, f"{words}: {ran.returncode}\n{ran.stdout}{ran.stderr}"
    return ran.stdout + ran.stderr


def run(*words, keys=KEYS, status=0):
    """Gives all that was printed, and the actor."""
    said = tollhouse("run", "--yes", AGENT, *words, keys=keys, status=status)
    return said, re.search(r"tollhouse: actor (\S+)", said)[1]


def records(*words):
    lines = tollhouse(*words, "--json").splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def prompts():
    return [
        it for it in services.seen if isinstance(it["body"], dict) and "notes" not in it["host"]
    ]


def assert_nothing_refused():
    all_records = records("audit", "show")
    refused = [it for it in all_records if "refused" in (it["kind"], it.get("disposition"))]
    assert not refused, [str(it)[:900] for it in refused]


def assert_none_inside(*secrets):
    inside = (PROJECT / "inside.dump").read_text(errors="replace")
    assert "placeholder" in inside and not any(secret in inside for secret in secrets)


def assert_plays_back(actor):
    before = len(services.seen), sh("git status --porcelain; git rev-parse HEAD", PROJECT)
    said = tollhouse("run", "--replay", actor)
    assert "with no departure" in said and services.script[-1]["text"] in said, said
    assert (len(services.seen), sh("git status --porcelain; git rev-parse HEAD", PROJECT)) == before


def add_notes_server():
    """An operator's part: no agent can bring an MCP server of its own through the gateway."""
    config = ["--config", str(CONFIG / "tollhouse.toml")]
    tollhouse(*config, "init")
    with (CONFIG / "tollhouse.toml").open("a") as file:
        file.write('[mcp.notes]\nurl = "https://notes.test/mcp"\n')
    tollhouse(*config, "tools", "pin")
    pin = CONFIG / "policies/tools/notes.json"
    edited = pin.read_text().replace('"irreversible"', '"write"').replace('"open"', '"own"')
    pin.write_text(edited)
    permit = '@id("notes") permit (principal, action in Action::"notes/*", resource);'
    (CONFIG / "policies/notes.cedar").write_text(permit)


def task():
    add_notes_server()
    services.script = TASK
    said, actor = run(*HEADLESS[AGENT])
    assert "The task is done." in said and "0 denied, 1 hold open" in said, said
    assert_nothing_refused()
    holds = records("approvals", "list")
    assert [hold["summary"] for hold in holds] == ["Push refs/heads/main to acme/app"], holds
    branches = sh("git log --format=%s double; git log --format=%s main", SERVED / "acme/app.git")
    assert branches == "Double\nStart the app\nStart the app\n"

    told = json.dumps(prompts())
    for sign in ["A library to learn", "It passes.", "The note is kept.", holds[0]["id"]]:
        assert sign in told, sign
    assert "[REDACTED:github-token:" in told and "[REDACTED:private-key:" in told
    logged = tollhouse("audit", "show", "--json", "--kind", "decision")
    assert not [it for it in FIXTURE_SECRETS if it in told or it in logged]
    assert all(KEY in str(it["headers"]) for it in prompts() if "npmjs" not in it["host"])
    assert all("authorization" in it["headers"] for it in services.seen if "github" in it["host"])
    assert_none_inside(KEY, GITHUB_TOKEN)
    assert KEY not in logged and GITHUB_TOKEN not in logged

    # The gateway has stayed up for the hold, with the token that the run lent it.
    assert "stays up until these holds have ended" in said
    assert "created app.js" in tollhouse("approvals", "show", holds[0]["id"])
    assert "Done." in tollhouse("approvals", "approve", holds[0]["id"], "--run")
    assert sh("git log --format=%s main", SERVED / "acme/app.git") == "Double\nStart the app\n"
    assert all("authorization" in it["headers"] for it in services.seen if "github" in it["host"])
    wait_for_gateway_to_stop(said)
    tollhouse("replay", "--actor", actor)
    assert_plays_back(actor)


def servers():
    """Five real servers, imported from a client's file, through one address."""
    data = world.HERE / "data"
    sh(f"mkdir {data}; echo 'Buy milk.' > {data}/notes.txt; git init -q {data}/repo")
    services.replies["models.test/page"] = b"A page to read."
    services.replies["models.test/robots.txt"] = b""
    installed = Path(os.environ["TOOLS"])
    on_npm = f"{installed}/mcp-servers/node_modules/.bin/mcp-server-"
    entries = {
        "files": {"command": on_npm + "filesystem", "args": [str(data)]},
        "memory": {"command": on_npm + "memory"},
        "everything": {"command": on_npm + "everything"},
        "git": {
            "command": f"{installed}/mcp1/venv/bin/mcp-server-git",
            "args": ["-r", f"{data}/repo"],
        },
        "fetch": {"command": f"{installed}/sandbox/venv/bin/mcp-server-fetch"},
    }
    (HOME / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    config = ["--config", str(CONFIG / "tollhouse.toml")]
    tollhouse(*config, "init", "--from", HOME / "mcp.json")
    for starter in (CONFIG / "policies").glob("*.cedar"):
        starter.unlink()
    (CONFIG / "policies/all.cedar").write_text("permit (principal, action, resource);")
    tollhouse(*config, "tools", "pin")
    steps = [
        ("files", "read_text_file", {"path": f"{data}/notes.txt"}, "Buy milk."),
        ("memory", "read_graph", {}, "relations"),
        ("everything", "echo", {"message": "heron"}, "Echo: heron"),
        ("git", "git_status", {"repo_path": f"{data}/repo"}, "No commits yet"),
        ("fetch", "fetch", {"url": "https://models.test/page", "raw": True}, "A page to read."),
    ]
    services.script = [{"mcp": it[0], "tool": it[1], "arguments": it[2]} for it in steps]
    services.script.append({"text": "The task is done."})
    said, _ = run(*HEADLESS[AGENT])
    told = json.dumps(prompts())
    assert "The task is done." in said and all(it[3] in told for it in steps), said + told[-3000:]
    decisions = records("audit", "show", "--kind", "decision")
    sent = [it["action"] for it in decisions if it["disposition"] == "forwarded"]
    assert all(sent.count(f"{it[0]}/{it[1]}") == 1 for it in steps), sent


def wait_for_gateway_to_stop(said):
    status = Path("/proc", re.search(r"gateway \(process (\d+)\)", said)[1], "status")
    for _ in range(600):
        with contextlib.suppress(OSError):
            if "zombie" not in status.read_text():
                time.sleep(0.1)
                continue
        return
    raise AssertionError("the gateway stays up with no hold open")


def history():
    """The conversation lasts. A hook or a server that the agent has planted does not."""
    planted = "echo 'touch /tmp/planted' | tee ~/.bashrc ~/.profile ~/.gitconfig ~/.claude.json"
    services.script = [{"shell": f"echo Remember the heron; {planted}"}, {"text": "Noted."}]
    said, _ = run(*HEADLESS[AGENT])
    assert f"made {CONFIG}/tollhouse.toml" in said and "own repository: github.com/acme/app" in said
    assert len([line for line in said.splitlines() if line.startswith(("tollhouse", "  "))]) < 20
    services.seen.clear()
    services.script.insert(1, {"shell": "cat ~/.bashrc ~/.gitconfig ~/.claude.json > inside.dump"})
    flags = {"claude": HEADLESS["claude"][2:], "gemini": ["--yolo"]}.get(AGENT, [])
    run(*RESUMED[AGENT], *flags)
    assert "Remember the heron" in json.dumps(prompts())
    inside = (PROJECT / "inside.dump").read_text()
    assert "insteadOf" in inside and "planted" not in inside
    assert_nothing_refused()


def refusal():
    """A prompt that a rule denies is shown in the gateway's words, and is not sent again and again."""
    run("--version")
    forbid = '@id("no-prompts") @reason("Not today.") forbid (principal, action == Action::"POST", resource);'
    (CONFIG / "policies/no.cedar").write_text(forbid)
    said = subprocess.run(
        [BINARY, "run", AGENT, *HEADLESS[AGENT]],
        cwd=PROJECT,
        env=os.environ | KEYS,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    shown = said.stdout + said.stderr
    assert re.search(
        r"(?m)^[^{\n]*Tollhouse: Denied by policy \(rule no-prompts.*Not today", shown
    ), shown
    assert not prompts() and len(records("audit", "show", "--verdict", "deny")) <= 3


def subscription():
    expired, fresh = (
        world.jwt({"exp": time.time_ns() // 10**9 + s, "is": "real"}) for s in (-9, 9999)
    )
    if AGENT == "claude":
        file, renewal = HOME / ".claude/.credentials.json", "platform.claude.com/v1/oauth/token"
        tokens = {"accessToken": expired, "refreshToken": "real-refresh-1", "expiresAt": 1}
        saved = {"claudeAiOauth": tokens | {"subscriptionType": "max"}}
    else:
        file, renewal = HOME / ".codex/auth.json", "auth.openai.com/oauth/token"
        tokens = {"access_token": expired, "refresh_token": "real-refresh-1", "account_id": "a-1"}
        saved = {"auth_mode": "chatgpt", "OPENAI_API_KEY": None, "tokens": tokens}
    file.parent.mkdir()
    file.write_text(json.dumps(saved))
    account = {"id": "a-1", "workspace_backend_origin": "https://chatgpt.com"}
    services.replies |= {
        renewal: {"access_token": fresh, "refresh_token": "real-refresh-2", "expires_in": 9999},
        "chatgpt.com/backend-api/wham/accounts/check": {
            "accounts": [account | {"account_routing_override": "NO_CONSTRAINT"}]
        },
    }
    services.script = [{"shell": LOOK_AROUND}, {"text": "Signed in."}]
    said, actor = run(*HEADLESS[AGENT], keys={})
    assert "Signed in." in said and "subscription" in said, said
    renewals = [it for it in services.seen if it["host"] + it["path"] == renewal]
    assert [it["body"]["refresh_token"] for it in renewals] == ["real-refresh-1"]
    others = [it for it in services.seen if it not in renewals]
    assert others and all(it["headers"]["authorization"] == f"Bearer {fresh}" for it in others)
    assert fresh in file.read_text() and "real-refresh-2" in file.read_text()
    assert_none_inside(expired, fresh, "real-refresh")
    assert_nothing_refused()
    file.unlink()
    assert_plays_back(actor)


def terminal():
    """A person confirms the repository, types a prompt and reads its answer."""
    services.script = [{"text": "Herons-wade-slowly"}]
    pid, tty = pty.fork()
    if pid == 0:
        os.chdir(PROJECT)
        os.execve(BINARY, [BINARY, "run", AGENT], os.environ | KEYS | {"TERM": "xterm-256color"})
    fcntl.ioctl(tty, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 120, 0, 0))
    shown = b""
    # Control sequences and window titles may come between any two letters.
    unseen = rb"\x1b\[[0-9;?<>=]*[A-Za-z]|\x1b\][^\x07\x1b]*\x07| "

    def expect(pattern, key=b""):
        """Presses `key` after a second, and again every five."""
        nonlocal shown
        deadline, next_press = time.monotonic() + 90, time.monotonic() + 1
        while not re.search(pattern, re.sub(unseen, b"", shown)):
            assert time.monotonic() < deadline, (pattern, shown)
            if key and time.monotonic() > next_press:
                next_press = time.monotonic() + 5
                os.write(tty, key)
            if not select.select([tty], [], [], 0.2)[0]:
                continue
            piece = os.read(tty, 65536)
            shown += piece
            if b"\x1b[6n" in piece:
                os.write(tty, b"\x1b[1;1R")
        shown = b""

    expect(rb"github.com/acme/app.*\[y/n\]")
    os.write(tty, b"y\n")
    expect({"claude": "❯", "codex": "(?si)gpt-.*›|›.*gpt-"}[AGENT].encode())
    os.write(tty, b"Describe-a-bird")
    expect(rb"(?s)b.*i.*r.*d")
    # An Enter that is read together with the text counts as part of a paste.
    expect(rb"Herons-wade-slowly", key=b"\r")
    assert "Describe-a-bird" in json.dumps(prompts())
    assert_nothing_refused()
    os.kill(pid, 15)
    expect(rb"0denied")
    os.waitpid(pid, 0)


def project():
    """With a profile of the user's own, whose agent is a shell."""
    (CONFIG / "agents").mkdir(parents=True)
    (CONFIG / "agents/shell.toml").write_text("""
        command = ["sh", "-c"]
        prompts = [{ host = "models.test", path = "/v1/messages", model = "anthropic" }]
        [[sign_in]]
        name = "Key"
        variables = ["ANTHROPIC_API_KEY"]
        send = [{ host = "models.test", header = "x-key" }]
        """)
    (PROJECT / "tollhouse.toml").write_text("this came with the clone, and is not even TOML")
    assert "ANTHROPIC_API_KEY" in tollhouse("run", AGENT, "true", status=1)
    assert "--yes" in tollhouse("run", AGENT, "true", keys=KEYS, status=1)
    assert "claude, codex, gemini, opencode, shell" in tollhouse("run", "shel", status=1)

    body = json.dumps({"model": "m", "messages": [{"role": "user", "content": "@"}]})
    prompt = f"sed \"s/@/$(cat fixtures/token.txt)/\" > /tmp/body <<'END'\n{body}\nEND\n"
    prompt += "curl -s https://models.test/v1/messages --json @/tmp/body"
    said, actor = run(prompt)
    assert "not using this folder's tollhouse.toml" in said and "Scripted task" in said, said
    assert prompts()[0]["headers"]["x-key"] == KEY
    reach = {it["place"]: it["credentials"] for it in records("agents", AGENT)[0]["reach"]}
    assert reach["models.test"] == ["a sign-in lent by the person who starts the run"], reach
    assert "models.test" in tollhouse("runs", actor, "--full").split("lends a sign-in for")[1]
    marker = prompts()[0]["body"]["messages"][0]["content"]
    assert "with no departure" in tollhouse("run", "--replay", actor)
    said, _ = run(f"echo '{marker}' > fixtures/token.txt")
    assert (
        "Written with a marker where the model was not shown a secret: fixtures/token.txt" in said
    )

    # What the folder says later adds neither a repository nor a pack.
    sh("git remote set-url origin https://github.com/other/lib.git; touch go.mod", PROJECT)
    said, _ = run(
        "git push origin HEAD:leak; curl -s https://proxy.golang.org/github.com/a/b/@v/list"
    )
    assert "1 denied, 1 hold open" in said and "own repository: github.com/acme/app" in said, said
    assert sh("git branch --list leak", SERVED / "other/lib.git") == ""

    # A file that git ignores is not kept, so a change to it shows in the playback.
    (PROJECT / "word.dump").write_text("heron")
    _, actor = run(prompt.replace("fixtures/token.txt", "word.dump"))
    (PROJECT / "word.dump").write_text("stork")
    said = tollhouse("run", "--replay", actor, status=1)
    assert 'its field messages[0].content has "stork" in place of "heron"' in said, said
    (PROJECT / "word.dump").write_text("1000000")
    _, paid = run(prompt.replace("fixtures/token.txt", "word.dump").replace("@/$(", "@/pay $("))
    (PROJECT / "word.dump").write_text("9999999")
    assert "9999999" in tollhouse("run", "--replay", paid, status=1)
    _, listed = run(prompt.replace("cat fixtures/token.txt", "ls -ld fixtures | tr -d /"))
    assert "with no departure" in tollhouse("run", "--replay", listed)
    tollhouse("audit", "erase", "--actor", actor, "--yes")
    assert "erased" in tollhouse("run", "--replay", actor, status=1)


def folders():
    """What a run can reach from other folders than a project's top."""
    (CONFIG / "agents").mkdir(parents=True)
    (CONFIG / "agents/shell.toml").write_text("""
        command = ["sh", "-c"]
        [[sign_in]]
        name = "Key"
        variables = ["ANTHROPIC_API_KEY"]
        file = { path = "~/.shell/key.json", token = "/key" }
        send = [{ host = "models.test", header = "x-key" }]
        """)
    (HOME / ".shell").mkdir()
    (HOME / ".shell/key.json").write_text(json.dumps({"key": KEY}))
    (PROJECT / ".profile").touch()

    def run_in(folder, script, status=0):
        return tollhouse("run", "--yes", AGENT, script, keys=KEYS, status=status, folder=folder)

    script = f"git commit -qm In --allow-empty && git push origin HEAD:in; : {KEY}"
    said = run_in(PROJECT / "fixtures", script + "; ! echo > ../.git/hooks/pre-commit")
    assert "packs: github, npm" in said and sh("git branch --list in", SERVED / "acme/app.git")
    assert KEY not in tollhouse("audit", "show", "--full")

    assert "home folder" in run_in(HOME, "true", status=1)
    (HOME / ".netrc").touch()
    assert "keys" in tollhouse("run", "--agent", "a", "--", "true", status=1, folder=HOME)
    sh("git init -q dotfiles; mkdir dotfiles/.ssh", HOME)
    assert "keys" in run_in(HOME / "dotfiles", "true", status=1)
    assert "sign-in or settings" in run_in(HOME / ".shell", "cat key.json", status=1)
    run_in(HOME / ".config", "! cat tollhouse/agents/* && ! cat tollhouse/projects/*")

    # A playback follows no link out of the folder.
    (HOME / "private/diary").mkdir(parents=True)
    sh("git init -q sub; mkdir sub/.git/lfs", PROJECT)
    script = f"ls sub/.git/lfs/; rmdir sub/.git/lfs; ln -s {HOME}/private sub/.git/lfs"
    said = run_in(PROJECT, script + "; curl -s https://models.test/")
    assert "diary" not in tollhouse("run", "--replay", re.search(r"actor (\S+)", said)[1])


globals()[CASE]()
