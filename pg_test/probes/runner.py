"""Runs the probes side by side, removes their datasets, and prints the table whatever has happened."""

import signal
import sys
import threading
import uuid
from collections.abc import Sequence
from contextlib import ExitStack, closing
from time import monotonic

from harness import destination
from probes import report
from probes.answer import Finding, Refused
from probes.dataset import Dataset
from probes.questions import Question
from probes.scratch import Scratch
from probes.waiting import Waiting
from probes.writer import Writer

# How much longer than one wait the whole run may take.
GRACE_S = 180
REMOVAL_S = 30
UNFINISHED = Finding("the run ended first", None)


def _not_probed(error: Exception) -> Finding:
    if isinstance(error, Refused):
        return Finding(str(error.answer), None, error.answer.message)
    # Its text could name a host, a file or a secret.
    return Finding(type(error).__name__, None)


def _ask(question: Question, scratch: Scratch, findings: dict[str, Finding]) -> None:
    try:
        finding = question.probe(scratch)
    except Exception as error:
        finding = _not_probed(error)
    if not scratch.waiting.ended.is_set():
        findings[question.text] = finding


def _remove(dataset: Dataset, left: list[str]) -> None:
    def is_removed() -> bool:
        try:
            dataset.remove()
        except Exception:
            return False
        return True

    # A probe's last call may still be in the way.
    if not Waiting(REMOVAL_S).poll(is_removed, bool):
        left.append(f"{dataset.project}:{dataset.name}")


def _probe(
    project: str,
    questions: Sequence[Question],
    waiting: Waiting,
    findings: dict[str, Finding],
    cleanup: ExitStack,
    left: list[str],
) -> None:
    deadline, threads = monotonic() + waiting.limit_s + GRACE_S, []
    for is_collated in sorted({question.is_collated for question in questions}):
        own = [question for question in questions if question.is_collated == is_collated]
        place = destination.real(project, f"bq_cdc_probes_{uuid.uuid4().hex}")
        dataset = Dataset(place, waiting)
        cleanup.callback(_remove, dataset, left)
        writer = cleanup.enter_context(closing(Writer(place, waiting)))
        try:
            dataset.create(**({"defaultCollation": "und:ci"} if is_collated else {}))
        except Exception as error:
            findings.update({question.text: _not_probed(error) for question in own})
            continue
        for number, question in enumerate(own):
            scratch = Scratch(dataset, writer, waiting, f"t{number}")
            # A daemon, so that a call without an answer cannot hold up the removal or the exit.
            threads.append(threading.Thread(target=_ask, args=(question, scratch, findings), daemon=True))
            threads[-1].start()
    for thread in threads:
        thread.join(max(deadline - monotonic(), 0))


def run(project: str, questions: Sequence[Question], wait_s: float) -> bool:
    """False if an answer is not handled, nothing could be probed, or a dataset is left."""
    findings = {question.text: UNFINISHED for question in questions}
    waiting, cleanup = Waiting(wait_s), ExitStack()
    left: list[str] = []
    try:
        _probe(project, questions, waiting, findings, cleanup, left)
    finally:
        # A second Ctrl-C must not leave the datasets behind.
        handlers = {
            number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGINT, signal.SIGTERM)
        }
        waiting.ended.set()
        cleanup.close()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for name in left:
            print(f"error: a dataset may be left. Run: bq rm -r -f -d {name}", file=sys.stderr)
        print(f"\n{report.table(findings, project)}", flush=True)
    verdicts = {finding.handled for finding in findings.values()}
    return True in verdicts and False not in verdicts and not left
