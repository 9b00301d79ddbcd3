"""Each command that ends by itself, beside a running gateway with a small store or a large one."""

import os
import re
import shutil
import subprocess

import filled
from filled import RARE_TEXT, Store, Times, median_millis
from rig import CORES, Rig

TURNS = 3
TESTS = """
agent = "clerk"
groups = ["support"]
[[case]]
name = "a deletion waits"
request = "DELETE http://localhost/orders/1"
expect = "hold"
"""
# The words, and what the output must hold. Those that change something have a new subject each
# turn, and those that would spoil the others come last.
COMMANDS = (
    ("--config new-{turn}/tollhouse.toml init", "starter.cedar"),
    ("completions bash", "complete"),
    ("token --agent clerk", "eyJ"),
    ("doctor", "match their pins"),
    ("trust", "is trusted"),
    ("tools list", "orders/find_order"),
    ("tools pin", "already pinned"),
    ("policy check", "100 rules: 0 errors"),
    ("policy test", "1 passed"),
    ("policy explain {record}", "allow, by api"),
    ("policy explain --agent clerk --group support GET http://localhost/", "allow, by api"),
    ("policy explain --agent clerk --group support", "orders/find_order"),
    ("policy learn --actor {actor} --out learned-{turn}", "Wrote 1 permit"),
    ("policy upgrade", "up to date"),
    ("policy unused --since 30d", "rule-1"),
    ("agents", "{agent}"),
    ("agents {agent}", "CAN REACH"),
    ("runs --agent {agent}", "{actor}"),
    ("runs {actor}", "find_order"),
    ("audit show", "{record}"),
    ("audit show --no-content", "{record}"),
    ("audit show --actor {actor}", "{record}"),
    ("audit show --agent {agent}", "{record}"),
    ("audit show --hold {hold}", "{hold}"),
    (f"audit show --text {RARE_TEXT}", "{record}"),
    ("audit export --actor {actor} -o bundle-{turn}", "Anyone can check"),
    ("audit export --format jsonl", "{record}"),
    ("audit export --format ocsf", "{record}"),
    ("audit export --format csv", "{record}"),
    ("audit verify", "Verified"),
    ("audit verify bundle-{turn} --key {key}", "records of actor {actor}"),
    ("audit key", "{key}"),
    ("audit checkpoint", '"checkpoint"'),
    ("audit backup backup-{turn}", "Wrote"),
    ("replay --actor {actor}", "the same, 0 changed"),
    ("replay --actor {actor} --policies policies", "the same, 0 changed"),
    ("replay --all", "the same, 0 changed"),
    ("approvals list", "{hold}"),
    ("approvals list --console {console}", "{hold}"),
    ("approvals show {hold}", "find_order"),
    ("approvals approve {hold}", "is approved"),
    ("approvals reject {second_hold}", "is rejected"),
    ("users add person-{turn}", "/welcome/"),
    ("users set person-{turn} --role auditor", "auditor"),
    ("users link person-{turn}", "/welcome/"),
    ("users token person-{turn}", "thp_"),
    ("users disable person-{turn}", "disabled"),
    ("users enable person-{turn}", "no password yet"),
    ("users list", "person-{turn}"),
    ("freeze {other}", "Froze actor {other}"),
    ("freezes", "{other}"),
    ("thaw {other}", "Thawed actor {other}"),
    ("audit legal-hold place --actor {other} --reason case", "{other}"),
    ("audit legal-hold list", "{other}"),
    ("audit legal-hold lift --actor {other}", "{other}"),
    ("audit erase --actor {other} --yes", "Erased the content"),
    ("--config keeping.toml audit prune", "removed 0 records"),
    ("audit key --rotate", "tollhouse+"),
    ("keys rotate", "is replaced"),
    ("--config new-{turn}/tollhouse.toml audit restore backup-{turn}", "is restored"),
)


def subjects(store: Store, turn: int) -> dict[str, object]:
    return {
        "turn": turn,
        "actor": store.actor,
        "agent": store.actor.rsplit("-", 1)[0],
        "record": store.record,
        "hold": store.holds[turn]["id"],
        "second_hold": store.holds[TURNS + turn]["id"],
        "other": store.holds[2 * TURNS + turn]["actor"],
        "key": store.gateway.cli("audit", "key").strip(),
        "console": store.console.url,
    }


def prepare(store: Store) -> None:
    folder = store.gateway.folder
    (folder / "policies/tests.toml").write_text(TESTS)
    config = (folder / "tollhouse.toml").read_text()
    (folder / "keeping.toml").write_text(f'{config}\naudit.keep_content = "90d"')
    for turn in range(TURNS):
        # A backup opens only with the root secret of its time.
        state = folder / f"new-{turn}/.tollhouse"
        state.mkdir(mode=0o700, parents=True)
        shutil.copy(folder / ".tollhouse/root.key", state)


def commands(store: Store) -> Times:
    prepare(store)
    gateway = store.gateway
    turns = [subjects(store, turn) for turn in range(TURNS)]
    variables = {**os.environ, "XDG_STATE_HOME": str(gateway.rig.folder / "user-state")}

    def millis(words: str, text: str) -> float:
        token = {"TOLLHOUSE_API_TOKEN": store.console.token} if "--console" in words else {}

        def run(turn: int) -> None:
            command = [gateway.binary, *words.format_map(turns[turn]).split()]
            done = subprocess.run(
                command, cwd=gateway.folder, env=variables | token, capture_output=True, check=False
            )
            wanted = text.format_map(turns[turn]).encode()
            if done.returncode or not (wanted in done.stdout or wanted in done.stderr):
                said = (done.stdout[-2000:] + done.stderr).decode(errors="replace")
                raise SystemExit(f"`{words}` should say {text!r}. Exit {done.returncode}:\n{said}")

        return median_millis(TURNS, run)

    # A person's command may use every core.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, CORES)
    for words, text in COMMANDS:
        shown = re.sub(r"--config \S+ |-{turn}", "", words)
        yield (
            f"`{shown.format_map({name: name.upper() for name in turns[0]})}`",
            millis(words, text),
        )
    os.sched_setaffinity(0, cores)


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    filled.compare("Commands", rig, binary, tokens, commands)
