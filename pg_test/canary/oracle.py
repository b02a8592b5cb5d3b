"""No marked value shows anywhere, unless a call has revealed it. This knows nothing else of the product."""

import re

MARK = re.compile(r"CANARY_\w+", re.IGNORECASE)


class Leak(Exception):
    pass


def marks(text: str) -> set[str]:
    return {mark.upper() for mark in MARK.findall(text)}


def check(place: str, text: str, revealed: set[str]) -> None:
    if leaked := marks(text) - revealed:
        raise Leak(f"{', '.join(sorted(leaked))} showed in {place}")
