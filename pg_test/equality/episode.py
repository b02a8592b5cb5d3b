"""One seed's rounds, on a fresh stack."""

import random
import shutil
from collections import Counter
from contextlib import suppress

import psycopg

from equality import analyst, company, forgetting, heirs, names, oracle, steps
from equality.oracle import Difference
from equality.subjects import FILTER_FUNCTION, SUBJECTS, Subject
from equality.turn import Turn, Weights
from harness import workspace
from harness.stack import Stack
from harness.wait import until

WEIGHTS = steps.WEIGHTS | names.WEIGHTS | heirs.WEIGHTS
STEPS_IN_A_ROUND = 200
SETTINGS = {"fsync": "off", "max_worker_processes": 16}
# BigQuery allows five changes to a table in ten seconds.
PATIENCE = 180
# The key of one that may get children is not unique.
FOLLOWED = [
    subject for subject in SUBJECTS if subject.is_history and (subject.is_partitioned or not subject.has_key)
]
KEYLESS_STOPS = "SELECT hint FROM bq_cdc.problems WHERE subject ~ 'keyless' AND problem ~ 'which row'"


class Episode:
    def __init__(self, stack: Stack, seed: int) -> None:
        self.stack, self.numbers = stack, random.Random(seed)
        self.tally: Counter[str] = Counter()
        self.script: list[str] = []
        self.tampered: set[Subject] = set()
        self.is_in_a_company = seed % 2 == 1
        self.followers = [analyst.Follower(stack, subject, "id, _etl_deleted") for subject in FOLLOWED]

    def begin(self) -> None:
        if self.is_in_a_company:
            company.set_defaults(self.stack)
        self.stack.sql(FILTER_FUNCTION.format(4))
        for subject in SUBJECTS:
            subject.create(self.stack)
        self.beacon = analyst.Beacon(self.stack)
        self.registry = forgetting.Registry(self.stack, self.numbers)
        self.stack.sync()
        for subject in SUBJECTS if self.is_in_a_company else []:
            company.protect(self.stack, subject)

    def transaction(self, subject: Subject, weights: Weights) -> None:
        chosen = self.numbers.choices(
            list(weights), list(weights.values()), k=self.numbers.choice([1, 1, 2, 5])
        )
        with self.stack.pg.connect() as connection, connection.transaction():
            for step in chosen:
                statement = step(Turn(connection, subject, self.numbers))
                self.tally["steps"] += 1
                try:
                    with connection.transaction():
                        connection.execute(statement.encode())
                except (
                    psycopg.DataError,
                    psycopg.IntegrityError,
                    psycopg.ProgrammingError,
                    psycopg.InternalError,
                    psycopg.errors.ObjectNotInPrerequisiteState,
                ):
                    continue
                self.tally[f"{step.__name__} done"] += 1
                self.script.append(statement)
        self.script.append("COMMIT")

    def rotate(self) -> None:
        """A table loses its name in one transaction, and another takes it in a later one."""
        self.tally["rotations"] += 1
        subject = self.numbers.choice(SUBJECTS)
        for statement in [names.retire(subject), names.succeed(subject, self.numbers.randrange(5))]:
            self.stack.sql(statement)
            self.script += [statement, "COMMIT"]
            if self.numbers.random() < 0.5:
                self.settle()

    def kill(self) -> None:
        self.tally["kills"] += 1
        self.script.append("-- a kill")
        if self.numbers.random() < 0.5:
            self.stack.sidecar.kill()
            self.stack.sidecar.start()
        else:
            self.stack.pg.crash()
            self.stack.pg.start()

    def settle(self) -> None:
        """Waits for every table. The stops that are expected are mended as their hints say."""
        self.stack.sql("SELECT bq_cdc.resume()")

        def is_in_step() -> bool:
            if self.is_in_a_company:
                self.tally["doubts about a tag"] += company.settle_doubts(self.stack)
            for (hint,) in self.stack.sql(KEYLESS_STOPS):
                self.tally["stops"] += 1
                # The hint has the table's name as of its last attempt.
                with suppress(psycopg.errors.UndefinedTable):
                    self.stack.sql(hint.rpartition("run: ")[2])
            return bool(self.stack.value("SELECT bq_cdc.wait_for_sync('3 s')"))

        try:
            until(is_in_step, "every table", PATIENCE)
        except TimeoutError as error:
            raise Difference(f"not in step: {self.stack.sql('TABLE bq_cdc.problems')}") from error

    def matches(self, subject: Subject, repair: bool = False) -> bool:
        return bool(self.stack.value("SELECT matches FROM bq_cdc.verify(%s, %s)", [subject.name, repair]))

    def check(self, subject: Subject) -> None:
        if subject.is_polled:
            try:
                until(lambda: not oracle.describe(self.stack, subject, ""), "a reconciliation", PATIENCE)
            except TimeoutError:
                oracle.check(self.stack, subject, "")
            return
        oracle.check(self.stack, subject, subject.suffix)
        if subject.is_history and subject.has_key:
            self.stack.sql("SELECT bq_cdc.compact(%s)", [subject.name])
            oracle.check(self.stack, subject, "_compacted")

    def follow(self) -> None:
        """Takes a window of one feed, whatever is under way."""
        follower = self.numbers.choice(self.followers)
        follower.follow(self.beacon.check().get(follower.subject.name))
        self.tally["windows"] += 1

    def check_queries(self) -> None:
        """The keys have been followed through everything. Whole rows are, while one table's columns stay."""
        subject = self.numbers.choice(FOLLOWED)
        times, whole = (
            analyst.times_past_now(self.stack, FOLLOWED),
            analyst.Follower(self.stack, subject, "*"),
        )
        for follower in [*self.followers, whole]:
            follower.follow(times[follower.subject.name])
            follower.check()
        for _ in range(3):
            for _ in range(3):
                self.transaction(subject, steps.OF_ROWS)
            self.settle()
            whole.follow(analyst.times_past_now(self.stack, [subject])[subject.name])
            whole.check()
        self.check(subject)
        for subject in FOLLOWED:
            analyst.check_versions(self.stack, subject)
            if subject not in self.tampered:
                analyst.check_soft_deletes(self.stack, subject)

    def check_verify(self, subject: Subject) -> None:
        """It agrees with the oracle, also once rows have been deleted in BigQuery, and then repairs those."""
        if not self.matches(subject):
            raise Difference(f"verify finds a difference in {subject.name}, and the oracle none")
        if subject.is_polled or self.stack.emulator is None:
            return
        physical = (
            f"`{self.stack.bq.project}.{self.stack.bq.dataset}.{self.stack.table(subject.name)['bq_table']}`"
        )
        self.stack.emulator.tamper(f"DELETE FROM {physical} WHERE MOD(id, 7) = {self.numbers.randrange(7)}")
        # A history whose past has been changed must be loaded from the start.
        for follower in [follower for follower in self.followers if follower.subject == subject]:
            follower.after, follower.rows = None, Counter()
        self.tampered.add(subject)
        # `_current` would go on showing the rows that its compacted table has.
        if subject.is_history and subject.has_key:
            self.stack.bq.delete(f"{subject.name}_compacted")
            self.stack.sql("SELECT bq_cdc.compact(%s)", [subject.name])
        differs = oracle.describe(self.stack, subject, subject.suffix) is not None
        self.tally["tamperings"] += differs
        if self.matches(subject, repair=True) == differs:
            raise Difference(f"verify and the oracle disagree on {subject.name} after tampering")
        self.script.append(f"-- rows of {subject.name} were deleted in BigQuery, and repaired")

    def round(self) -> None:
        end = self.tally["steps"] + STEPS_IN_A_ROUND
        while self.tally["steps"] < end:
            self.transaction(self.numbers.choice(SUBJECTS), WEIGHTS)
            self.beacon.flash()
            self.tally[self.registry.step()] += 1
            if self.numbers.random() < 0.04:
                self.follow()
            if self.numbers.random() < 0.02:
                self.kill()
            if self.numbers.random() < 0.01:
                self.rotate()
        self.settle()
        self.registry.check()
        for subject in SUBJECTS:
            self.check(subject)
            if self.is_in_a_company:
                company.check(self.stack, subject)
        self.check_queries()
        self.check_verify(self.numbers.choice(SUBJECTS))
        self.script.append("-- all were equal")


def run(seed: int, rounds: int = 5) -> Counter[str]:
    """Raises `Difference`, and then keeps the logs and the statements."""
    directory = workspace.new_directory("equality")
    stack = Stack(directory, SETTINGS, sidecar_args=["--sync-every", "0.3"])
    episode = Episode(stack, seed)
    try:
        stack.start()
        episode.begin()
        for _ in range(rounds):
            episode.round()
        if crashes := stack.crashes():
            raise Difference("\n".join(crashes))
    except Difference as difference:
        (directory / "script.sql").write_text(";\n".join(episode.script))
        raise Difference(f"{difference}\nThe logs and script.sql are in {directory}.") from difference
    finally:
        stack.close()
    shutil.rmtree(directory)
    return episode.tally
