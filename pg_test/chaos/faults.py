"""The emulator's faults: passing ones, and those that hold a call open for a kill."""

from collections import Counter
from dataclasses import dataclass
from random import Random

from chaos.model import REFUSABLE, Table
from harness.emulator import Emulator
from harness.wait import until

KINDS = ["error", "lose_ack", "in_band", "refuse_rows", "hang", "store_and_hang"]
CODES = [
    "UNAVAILABLE",
    "INTERNAL",
    "ABORTED",
    "CANCELLED",
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "RESOURCE_EXHAUSTED",
]
CALLS = [
    "append",
    "create_stream",
    "finalize",
    "tables.get",
    "tables.insert",
    "tables.patch",
    "tables.delete",
]


@dataclass(frozen=True)
class Fault:
    call: str
    kind: str
    table: Table | None
    index: int


class Faults:
    def __init__(self, emulator: Emulator, random: Random, fired: Counter[str]) -> None:
        self._emulator = emulator
        self._random = random
        self._fired = fired
        self._count = 0

    def add(
        self, call: str, kind: str, table: Table | None = None, skip: int = 0, times: int | None = 1
    ) -> Fault:
        effect = {"kind": kind}
        if kind == "refuse_rows":
            effect["containing"] = REFUSABLE
        elif "hang" not in kind:
            effect["code"] = self._random.choice(CODES)
        self._emulator.inject(call, effect, table.name if table else None, skip, times)
        self._count += 1
        return Fault(call, kind, table, self._count - 1)

    def scatter(self) -> None:
        """Adds a few that pass by themselves, to fire in whatever comes next."""
        random = self._random
        for call in random.choices([*CALLS, "append", "append", "token"], k=random.randint(0, 3)):
            kinds = ["error", "lose_ack", *(["in_band", "refuse_rows"] if call == "append" else [])]
            self.add(call, random.choice(kinds), skip=random.randint(0, 3), times=random.randint(1, 2))

    def has_fired(self, fault: Fault, times: int = 1) -> bool:
        return bool(self._emulator.faults()[fault.index]["fired"] >= times)

    def wait_for(self, fault: Fault, times: int = 1) -> None:
        until(lambda: self.has_fired(fault, times), f"{fault} to fire {times} times")

    def clear(self) -> None:
        """Also lets the hung calls take effect, even if their caller is long dead."""
        for fault in self._emulator.faults():
            self._fired[fault["effect"]["kind"]] += fault["fired"]
        self._emulator.clear_faults()
        self._count = 0
