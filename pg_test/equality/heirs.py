"""Inheritance children that come and go, and rewrites that change no value."""

from equality.turn import Turn, Weights

CHILDREN = 3


def _child(turn: Turn) -> str:
    """None of a table that has been replaced, whose options would come with it and stop this one."""
    return f"{turn.t}_{turn.oid}_child{turn.numbers.randrange(CHILDREN)}"


def _parent(turn: Turn) -> str:
    return turn.numbers.choice([turn.t, turn.t, _child(turn)])


def add_child(turn: Turn) -> str:
    """One that lacks its parent's key would stop a history, and is flagged in a polled table."""
    subject, child, parent = turn.subject, _child(turn), _parent(turn)
    needs_key = subject.is_history or subject.is_polled or turn.numbers.random() < 0.7
    key = "PRIMARY KEY (id), " if subject.has_key and needs_key else ""
    identity = f"ALTER TABLE {child} REPLICA IDENTITY {'DEFAULT' if key else 'FULL'}"
    return turn.numbers.choice(
        [
            f"CREATE TABLE {child} ({key}extra int) INHERITS ({parent}); {identity}; {turn.insert(child)}",
            f"""CREATE TABLE {child} ({key}extra int, LIKE {parent} INCLUDING DEFAULTS); {identity};
                {turn.insert(child)}; ALTER TABLE {child} INHERIT {parent}""",
        ]
    )


def insert_into_child(turn: Turn) -> str:
    return turn.insert(_child(turn))


def inherit(turn: Turn) -> str:
    return f"ALTER TABLE {_child(turn)} {turn.numbers.choice(['', 'NO'])} INHERIT {_parent(turn)}"


def drop_child(turn: Turn) -> str:
    return f"DROP TABLE {_child(turn)} CASCADE"


def truncate_only(turn: Turn) -> str:
    return f"TRUNCATE ONLY {_parent(turn)}"


def widen(turn: Turn) -> str:
    names = [name for name, type_name in turn.types.items() if type_name == "integer"]
    name = turn.numbers.choice([*names, "id"])
    return f"ALTER TABLE {turn.t} ALTER {name} TYPE {turn.numbers.choice(['bigint', 'bigint', 'integer'])}"


def rewrite_child(turn: Turn) -> str:
    return f"ALTER TABLE {_child(turn)} ALTER extra TYPE int USING id"


def reindex(turn: Turn) -> str:
    return f"REINDEX TABLE {turn.part}"


WEIGHTS: Weights = {
    insert_into_child: 30,
    add_child: 8,
    inherit: 4,
    widen: 4,
    rewrite_child: 2,
    drop_child: 1,
    truncate_only: 1,
    reindex: 1,
}
