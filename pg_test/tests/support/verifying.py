"""What the tests of bq_cdc.verify share."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

CLEAN = {"matches": True, "set_aside": 0, "differing_rows": 0, "differing_keys": []}


def verify(stack, table, repair=False, timeout="2 min"):
    return stack.row("SELECT * FROM bq_cdc.verify(%s, %s, %s)", [table, repair, timeout])


def differences(result):
    """By id."""
    return {entry["key"]["id"]: entry["difference"] for entry in result["differing_keys"]}


def tamper(stack, table, statement):
    """Runs DML on the table in BigQuery that holds the rows, which `{t}` stands for."""
    physical = f"`{stack.bq.project}.{stack.bq.dataset}.{stack.table(table)['bq_table']}`"
    stack.emulator.tamper(statement.replace("{t}", physical))


@contextmanager
def writing(stack, statements, rounds=25):
    """Runs the statements in turn, with `{n}` a small random number.

    The rounds are few and spread out, because the emulator's queries slow down as a history grows.
    """
    done = threading.Event()

    def write(seed):
        numbers = random.Random(seed)
        with stack.pg.connect() as connection:
            for _ in range(rounds):
                for statement in statements:
                    connection.execute(statement.format(n=numbers.randrange(1, 4) + 3 * seed))
                if done.wait(0.03):
                    return

    with ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, seed) for seed in range(2)]
        try:
            yield
        finally:
            done.set()
        for writer in writers:
            writer.result()
