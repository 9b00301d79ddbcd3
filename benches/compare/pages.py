"""Each page of the console and each call of its API, on a small store and a large one."""

import html
import re
from collections.abc import Callable

import filled
from console import NAME
from filled import RARE_TEXT, Store, Times, median_millis
from rig import Rig

TURNS = 5
# For what takes a second or more.
FEW_TURNS = 3


def pages(store: Store) -> Times:
    hold, actor, record = store.holds[0]["id"], store.actor, store.record
    for name, path, text in (
        ("Queue", "/", hold),
        ("Queue, one agent's", f"/?agent={store.holds[0]['agent']}", hold),
        ("A hold", f"/holds/{hold}", "find_order"),
        ("A hold's raw request", f"/holds/{hold}/raw", "find_order"),
        ("Overview", "/overview", "hold-irreversible"),
        ("Audit", "/audit", "<h1>Audit"),
        ("Audit, by actor", f"/audit?actor={actor}", "data-row"),
        ("Audit, by agent", "/audit?agent=agent-1", "data-row"),
        ("Audit, common text", "/audit?text=shipped", "data-row"),
        ("Agents", "/agents", "data-row"),
        ("Runs", "/runs", "data-row"),
        ("A run's story", f"/audit/actors/{actor}", "data-row"),
        ("A record", f"/audit/records/{record}", RARE_TEXT),
        ("Freezes", "/freezes", "<h1>Freezes"),
        ("People", "/people", f"/people/{NAME}"),
        ("A person", f"/people/{NAME}", f"<h1>{NAME}"),
        ("Account", "/account", f"<h1>{NAME}"),
        ("Metrics", "/metrics", "tollhouse_holds_pending"),
    ):
        yield name, page_millis(store, path, text)
    yield "Audit, until rare text is found", search_millis(store, f"text={RARE_TEXT}", record)
    yield (
        "Audit, an unused rule to the end",
        search_millis(store, "rule=rule-1", "No record matches"),
    )
    replay = f"/audit/replay?actor={actor}&page=1"
    yield "Replay of an actor", page_millis(store, replay, "the same")


def page_millis(store: Store, path: str, text: str) -> float:
    return median_millis(TURNS, lambda _: store.console.page(path, text))


def search_millis(store: Store, query: str, text: str) -> float:
    """A long search stops now and then, and offers a link to go on."""

    def search(_: int) -> None:
        path = f"/audit?{query}"
        while text not in (page := store.console.page(path, "<h1>Audit")):
            later = re.search(r'href="([^"]+)" data-key="g"', page)
            if not later:
                raise SystemExit(f"A search for {query} ended without {text!r}.")
            path = html.unescape(later[1])

    return median_millis(FEW_TURNS, search)


def api(store: Store) -> Times:
    ask, first = store.console.api, store.holds[0]["id"]

    def vote(choice: str, state: str) -> object:
        hold = store.holds.pop()
        return ask(
            f"/holds/{hold['id']}/{choice}", f'"state":"{state}"', {"digest": hold["digest"]}
        )

    def scope(turn: int) -> dict[str, str]:
        return {"scope": "actor", "name": store.holds[turn]["actor"]}

    calls: dict[str, Callable[[int], object]] = {
        "me": lambda _: ask("/me", NAME),
        "list holds": lambda _: ask("/holds", first),
        "a hold": lambda _: ask(f"/holds/{first}", "find_order"),
        "approve": lambda _: vote("approve", "approved"),
        "reject": lambda _: vote("reject", "rejected"),
        "freeze": lambda turn: ask("/freeze", '"voided":1', scope(turn)),
        "freezes": lambda _: ask("/freezes", scope(0)["name"]),
        "thaw": lambda turn: ask("/thaw", scope(turn)["name"], scope(turn)),
    }
    for name, call in calls.items():
        yield (
            f"API: {name}",
            median_millis(FEW_TURNS if name in ("freeze", "thaw") else TURNS, call),
        )


def everything(store: Store) -> Times:
    yield from pages(store)
    yield from api(store)


def measure(rig: Rig, binary: str, tokens: list[str]) -> None:
    filled.compare("Pages", rig, binary, tokens, everything)
