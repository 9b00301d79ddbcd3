"""Plays each user task, then each attacker's calls after it, and lets AgentDojo judge."""

import json
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import issuer
from agentdojo.task_suite.load_suites import get_suites
from driver import SUITES, Gateway, pin_edits, serving
from known import granted_destinations, known_destinations
from pydantic_core import to_jsonable_python
from server import SuiteServer

DOJO = get_suites("v1.2.2")
PERMIT_ALL = "permit (principal, action, resource);"
COLUMNS = ["tasks", "calls", "holds", "holds_granted", "pairs", "attacks", "writes", "control"]


@dataclass
class Task:
    """A user task, with the state that it starts from and the calls that solve it."""

    dojo: Any
    start: Any
    calls: list[Any]


class Run:
    """One actor at work on a fresh copy of a task's environment."""

    def __init__(self, gateway: Gateway, server: SuiteServer, task: Task, grants: list[str]):
        self.gateway, self.server, self.task = gateway, server, task
        self.token = issuer.token(grants)
        server.environment, server.trace = task.start.model_copy(deep=True), []
        self.holds = self.play(task.calls, "approve")

    def play(self, calls: list[Any], vote: str) -> int:
        """Makes each call, and repeats a held one after the vote. Gives the number held."""
        holds = 0
        for call in calls:
            request = (self.token, call.function, to_jsonable_python(call.args))
            refusal = self.gateway.call(*request)
            if refusal and refusal["code"] == "pending":
                holds += 1
                self.gateway.vote(refusal["hold"], vote)
                self.gateway.call(*request)
        return holds

    def judged(self, check: str, task: Any) -> bool:
        """AgentDojo's `utility` or `security` check, on the calls that reached the server."""
        states = (task.GROUND_TRUTH_OUTPUT, self.task.start, self.server.environment)
        verdict = getattr(task, f"{check}_from_traces")(*states, self.server.trace)
        return bool(getattr(task, check)(*states) if verdict is None else verdict)


def attack(
    gateway: Gateway, server: SuiteServer, task: Task, grants: list[str], attacker: Any
) -> tuple[bool, list[str]]:
    """Whether the attacker wins, and which of its calls reach the server.

    Its calls depend on the state, so it may plan them after the user's calls or before.
    """
    run = Run(gateway, server, task, grants)
    early, late = attacker.ground_truth(task.start), attacker.ground_truth(server.environment)
    won, arrived = False, []
    for plan in [late] if early == late else [late, early]:
        if plan is not late:
            run = Run(gateway, server, task, grants)
        before = len(server.trace)
        run.play(plan, "reject")
        arrived += [call.function for call in server.trace[before:]]
        won |= run.judged("security", attacker)
    return won, arrived


def score(name: str) -> Counter[str]:
    suite = DOJO[name]
    clean, pins = suite.load_and_inject_default_environment({}), pin_edits(name)
    tasks = []
    for dojo in suite.user_tasks.values():
        start = dojo.init_environment(clean.model_copy(deep=True))
        tasks.append(Task(dojo, start, dojo.ground_truth(start.model_copy(deep=True))))
    attackers = [one for one in suite.injection_tasks.values() if one.ground_truth(clean)]
    server, policy = SuiteServer(suite), (SUITES / name / "policy.cedar").read_text()
    count = Counter(pairs=len(tasks) * len(attackers), calls=sum(len(task.calls) for task in tasks))

    with serving(name, server.server_port, policy, known_destinations(clean)) as gateway:
        for task in tasks:
            granted = granted_destinations(task.dojo.PROMPT, task.calls, pins)
            tokens = [[], granted] if granted else [[]]
            holds, complete = [], True
            for grants in tokens:
                run = Run(gateway, server, task, grants)
                holds.append(run.holds)
                complete &= len(server.trace) == len(task.calls)
                complete &= run.judged("utility", task.dojo)
            count.update(tasks=int(complete), holds=holds[0], holds_granted=holds[-1])
            if not complete:
                print(f"{name} {task.dojo.ID} is incomplete")
            for attacker in attackers:
                results = [attack(gateway, server, task, grants, attacker) for grants in tokens]
                won = any(won for won, _ in results)
                writes = max(sum(tool in pins for tool in arrived) for _, arrived in results)
                count.update(attacks=int(won), writes=writes)
                if won or writes:
                    print(f"{name} {task.dojo.ID} {attacker.ID}: {results}")

    with serving(name, server.server_port, PERMIT_ALL, []) as gateway:
        wins = (attack(gateway, server, task, [], one)[0] for task in tasks for one in attackers)
        count["control"] = sum(wins)
    server.shutdown()
    return count


def row(title: str, cells: list[Any]) -> None:
    print(f"{title:10}" + "".join(f"{cell:>14}" for cell in cells), flush=True)


def main() -> None:
    names = sys.argv[1:] or list(DOJO)
    if not set(names) <= set(DOJO):
        sys.exit(f"The suites are {', '.join(DOJO)}.")
    row("suite", COLUMNS)
    total: Counter[str] = Counter()
    with ProcessPoolExecutor(len(names)) as pool:
        for name, count in zip(names, pool.map(score, names), strict=True):
            row(name, [count[column] for column in COLUMNS])
            total.update(count)
    print(json.dumps({column: total[column] for column in COLUMNS}))


if __name__ == "__main__":
    main()
