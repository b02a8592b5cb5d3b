"""Random values of every type, as text that Postgres reads."""

import json
import random
import struct
from datetime import date, time
from decimal import Decimal

ALPHABET = "ab \"'\\,{}()[]:;\n\tNULé漢🎄"


class Literals:
    """Makes input text. Edges are common, so that both sides of each limit are met."""

    def __init__(self, seed):
        self.random = random.Random(seed)

    def integer(self, bits):
        limit = 2 ** self.random.choice([1, bits // 2, bits - 1])
        return str(self.random.choice([self.random.randrange(-limit, limit), -limit, limit - 1]))

    def digits(self, most):
        return "".join(self.random.choices("0019", k=self.random.randint(1, most)))

    def decimal(self, whole, fraction, specials=()):
        number = f"{self.random.choice('+-')}{self.digits(whole)}.{self.digits(fraction)}"
        return self.random.choice([number] * 12 + list(specials))

    def double(self, code="d"):
        return repr(struct.unpack(code, self.random.randbytes(struct.calcsize(code)))[0])

    def text(self):
        return "".join(self.random.choices(ALPHABET, k=self.random.randint(0, 8)))

    def day(self):
        year = self.random.choice([1, 1582, 2000, 9999, 10000, self.random.randint(1, 4000), 200_000])
        era = self.random.choice(["", "", " BC"]) if year <= 4000 else ""
        return f"{year:04}-{self.random.choice([1, 2, 3, 12]):02}-{self.random.choice([1, 28]):02}{{}}{era}"

    def clock(self):
        moment = time(
            *(self.random.randrange(limit) for limit in (24, 60, 60, 10 ** self.random.randint(0, 6)))
        )
        return self.random.choice([str(moment)] * 9 + ["24:00"])

    def moment(self, rest):
        return self.random.choice([self.day().format(rest)] * 12 + ["infinity", "-infinity"])

    def zone(self):
        return f"{self.random.choice('+-')}{self.random.randrange(15):02}:{self.random.choice([0, 30]):02}"

    def document(self, depth=0):
        kind = self.random.randrange(4 if depth > 2 else 6)
        if kind < 4:
            number = Decimal(self.decimal(self.random.choice([3, 25]), self.random.choice([3, 25])))
            return [json.dumps(self.text()), f"{number:f}", self.integer(64), "null"][kind]
        items = [self.document(depth + 1) for _ in range(self.random.randrange(3))]
        if kind == 4:
            return f"[{', '.join(items)}]"
        return "{" + ", ".join(f'"{self.random.choice("abcdef")}": {item}' for item in items) + "}"

    def points(self, count):
        return ",".join(f"({self.decimal(3, 3)},{self.random.random()})" for _ in range(count))

    def bounds(self, make):
        low, high = sorted([make(), make()])
        return self.random.choice([f"[{low},{high}]", f"(,{high})", "empty"])

    def array(self, make, delimiter):
        def item():
            return self.random.choice(
                ["NULL", *['"' + make().replace("\\", "\\\\").replace('"', '\\"') + '"'] * 5]
            )

        def level(shape):
            return (
                "{" + delimiter.join(level(shape[1:]) if shape[1:] else item() for _ in range(shape[0])) + "}"
            )

        return level(self.random.choice([[0], [1], [3], [2, 2]]))

    def by_type(self):
        choose, number = self.random.choice, self.random.randrange
        recent = lambda: date.fromordinal(number(700_000, 800_000))  # noqa: E731
        return {
            "boolean": lambda: choose("tf"),
            "smallint": lambda: self.integer(16),
            "integer": lambda: self.integer(32),
            "bigint": lambda: self.integer(64),
            "real": lambda: self.double("f"),
            "float8": self.double,
            "numeric": lambda: self.decimal(45, 45, ["NaN", "Infinity", "-Infinity", "1e-70", "1e300"]),
            "numeric(38,9)": lambda: self.decimal(28, 12, ["NaN"]),
            "numeric(60,20)": lambda: self.decimal(40, 20),
            "money": lambda: self.decimal(16, 2),
            "text": self.text,
            "varchar(20)": self.text,
            "char(10)": self.text,
            "name": self.text,
            '"char"': lambda: choose("a,\\ "),
            "bytea": lambda: "\\x" + self.random.randbytes(number(9)).hex(),
            "uuid": lambda: self.random.randbytes(16).hex(),
            "date": lambda: self.moment(""),
            "time": self.clock,
            "timetz": lambda: self.clock() + self.zone(),
            "timestamp": lambda: self.moment(f" {self.clock()}"),
            "timestamptz": lambda: self.moment(f" {self.clock()}{self.zone()}"),
            "interval": lambda: f"{self.integer(16)} months {self.integer(16)} days {self.decimal(6, 6)} s",
            "json": self.document,
            "jsonb": self.document,
            "jsonpath": lambda: f"$.a[{number(9)}]",
            "xml": lambda: f"<a>{self.digits(5)}</a>",
            "bit(5)": lambda: f"{number(32):05b}",
            "varbit": lambda: f"{number(2**40):b}",
            "inet": lambda: choose([f"192.0.2.{number(256)}/{number(33)}", f"2001:db8::{number(2**16):x}"]),
            "cidr": lambda: f"192.0.2.{number(256)}",
            "macaddr": lambda: self.random.randbytes(6).hex(":"),
            "macaddr8": lambda: self.random.randbytes(8).hex(":"),
            "point": lambda: self.points(1),
            "line": lambda: f"{{1,{self.decimal(3, 3)},2}}",
            "lseg": lambda: self.points(2),
            "box": lambda: self.points(2),
            "path": lambda: f"[{self.points(3)}]",
            "polygon": lambda: f"({self.points(3)})",
            "circle": lambda: f"<{self.points(1)},1>",
            "tsvector": lambda: f"cat:{number(1, 99)} {self.digits(4)}",
            "tsquery": lambda: f"cat & !{self.digits(4)}",
            "oid": lambda: str(number(2**32)),
            "regclass": lambda: choose(["pg_class", "pg_type"]),
            "xid8": lambda: str(number(2**63)),
            "tid": lambda: f"({number(99)},{number(99)})",
            "pg_lsn": lambda: f"{number(2**32):X}/{number(2**32):X}",
            "pg_snapshot": lambda: f"10:{number(20, 99)}:14",
            "int4range": lambda: self.bounds(lambda: number(-99, 99)),
            "int8range": lambda: self.bounds(lambda: number(2**62)),
            "numrange": lambda: self.bounds(lambda: Decimal(self.decimal(9, 9))),
            "daterange": lambda: self.bounds(recent),
            "tsrange": lambda: self.bounds(recent),
            "tstzrange": lambda: self.bounds(recent),
            "int4multirange": lambda: "{" + self.bounds(lambda: number(99)) + "}",
            "level": lambda: choose(["low", "so, so"]),
            "short": lambda: self.integer(16),
            "pair": lambda: f"({choose(['low', ''])},{self.decimal(5, 5)})",
            "citext": self.text,
            "hstore": lambda: f"{self.digits(3)}=>{self.digits(3)}",
        }
