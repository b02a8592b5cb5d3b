"""What one probe works with."""

from dataclasses import dataclass

from probes.dataset import Dataset
from probes.waiting import Waiting
from probes.writer import Writer


@dataclass(frozen=True)
class Scratch:
    """The probes run at the same time, so each uses only the tables whose names start with its `table`."""

    dataset: Dataset
    writer: Writer
    waiting: Waiting
    table: str

    @property
    def quoted(self) -> str:
        return self.dataset.quoted(self.table)

    @property
    def default_stream(self) -> str:
        return self.writer.stream(self.table)

    def count(self, condition: str = "TRUE") -> int:
        return int(self.dataset.query(f"SELECT COUNT(*) FROM {self.quoted} WHERE {condition}")[0])
