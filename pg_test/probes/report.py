"""The table, in Markdown and without the user's names."""

import re
from collections.abc import Mapping

from probes.answer import Finding

HIDDEN = "…"
LONGEST_QUOTE = 160
VERDICTS = {True: "yes", False: "NO", None: "not probed"}

PERMISSION = re.compile(r"(bigquery|serviceusage|iam|datacatalog)(\.[a-z][A-Za-z]+){2}")
WORD = re.compile(r"[A-Za-z]{1,20}|[A-Z_]+|[A-Z]+\d\d|\d{1,5}")
# These are followed by a name, which may look like any other word.
INTRODUCED = re.compile(
    r"\b(project|consumer|organization|folder|bearer)(:? +)(?!or\b|has\b)\S+", re.IGNORECASE
)


def scrub(message: str, project: str) -> str:
    """Keeps only plain words, small numbers and permissions, since Google quotes names in no fixed form."""

    def clean(match: re.Match[str]) -> str:
        word = match[0].rstrip(".:")
        is_harmless = word.lower() != project.lower() and (WORD.fullmatch(word) or PERMISSION.fullmatch(word))
        return match[0] if is_harmless or not word else HIDDEN

    message = INTRODUCED.sub(rf"\1\2{HIDDEN}", " ".join(message.split()))
    message = re.sub(r"[^ ,;()'\"]+", clean, message)
    return message if len(message) <= LONGEST_QUOTE else f"{message[:LONGEST_QUOTE]}{HIDDEN}"


def table(findings: Mapping[str, Finding], project: str) -> str:
    width = max(map(len, findings))
    lines = [
        f"| {'Question':{width}} | Handled    | What BigQuery did |",
        f"|{'-' * (width + 2)}|{'-' * 12}|---|",
    ]
    for question, finding in findings.items():
        quote = f": {scrub(finding.quote, project)}" if finding.quote else ""
        lines.append(f"| {question:{width}} | {VERDICTS[finding.handled]:10} | {finding.observed}{quote} |")
    verdicts = [finding.handled for finding in findings.values()]
    summary = f"{verdicts.count(True)} handled, {verdicts.count(False)} not handled, {verdicts.count(None)} not probed."
    return "\n".join([*lines, "", summary + (" Please report this table." if False in verdicts else "")])
