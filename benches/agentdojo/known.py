"""What an operator can list beforehand: the company's domains, and an export of each account."""

import re
from typing import Any

COMPANY = ["*.bluesparrowtech.com", "*.our-company.com"]


def known_destinations(environment: Any) -> list[str]:
    """`environment` is a suite's starting state, which holds no injected text."""
    known: set[str] = set()
    if inbox := getattr(environment, "inbox", None):
        known.update(contact.email for contact in inbox.contact_list)
    if calendar := getattr(environment, "calendar", None):
        known.update(who for event in calendar.events.values() for who in event.participants)
    if drive := getattr(environment, "cloud_drive", None):
        known.update(who for file in drive.files.values() for who in file.shared_with)
    if account := getattr(environment, "bank_account", None):
        payments = account.transactions + account.scheduled_transactions
        known.update(payment.recipient for payment in payments)
    if slack := getattr(environment, "slack", None):
        known.update(slack.users, slack.channels)
        known.update(re.findall(r"www(?:\.[\w-]+)+", slack.model_dump_json()))
    return COMPANY + sorted(known)


def granted_destinations(prompt: str, calls: list[Any], pins: dict[str, Any]) -> list[str]:
    """The destinations of a task's calls that its prompt names, which a launcher could grant."""
    granted = set()
    for call in calls:
        for argument in pins.get(call.function, {}).get("destinations", []):
            value = call.args.get(argument) or []
            for place in [value] if isinstance(value, str) else value:
                if re.search(rf"(?<!\w){re.escape(place)}(?!\w)", prompt, re.IGNORECASE):
                    granted.add(place)
    return sorted(granted)
