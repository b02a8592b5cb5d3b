"""What a run has done, and whether that was enough to prove anything."""

from collections import Counter
from dataclasses import dataclass, field

from chaos.faults import KINDS
from chaos.kills import SUDDEN, Victim, Window

SKIPPED = "rows skipped after a recovery"
ASKED = "recoveries that asked the table"
HANDOVERS = "copies begun around a held commit"
AT_ONCE = "kills with appends open on several streams of a history"
OVERTAKEN = "kills with one lane behind the others"
WIDENED = "tables seen on more lanes than before"
NARROWED = "tables seen on fewer lanes than before"
UNDER_LOAD = "tables that widened under load"
DEPARTED = "removals with changes on their way"
REPLAYED = "kills of a table that had a replayer"
TAKEN_BACK = "mirrors taken over by a clone, and back"
REQUIRED = [
    SKIPPED,
    ASKED,
    HANDOVERS,
    AT_ONCE,
    OVERTAKEN,
    WIDENED,
    NARROWED,
    UNDER_LOAD,
    DEPARTED,
    REPLAYED,
    TAKEN_BACK,
]


@dataclass
class Tally:
    kills: Counter[tuple[Victim, Window]] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)

    def omissions(self) -> list[str]:
        windows = [window for window in Window if window != Window.OTHER]
        missed = [window for window in windows if not any(self.kills[victim, window] for victim in SUDDEN)]
        return [
            *(f"no SIGKILL hit the window '{window.value}'" for window in missed),
            *(f"no fault of the kind '{kind}' fired" for kind in KINDS if not self.faults[kind]),
            *(f"there were no {name}" for name in REQUIRED if not self.counts[name]),
        ]

    def __str__(self) -> str:
        rows = {victim.value: [self.kills[victim, window] for window in Window] for victim in Victim}
        rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
        lines = [f"{'kills':18}" + "".join(f"{name:>18}" for name in [*(w.value for w in Window), "all"])]
        lines += [f"{name:18}" + "".join(f"{n:18}" for n in [*row, sum(row)]) for name, row in rows.items()]
        lines += ["", "faults fired: " + ", ".join(f"{kind} {self.faults[kind]}" for kind in KINDS)]
        lines += [f"{name}: {count:,}" for name, count in sorted(self.counts.items())]
        return "\n".join(lines)
