"""What can be wrong with a record: an error that refuses the job, or a warning that is counted."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dsjob_runtime.rank import records

_MAX_KINDS = 20  # a warning may quote the data, which could then make one for every record


class BadRecord(Exception):
    """An invalid record. The caller adds the file and the location."""


class Finding(NamedTuple):
    """A warning about a record."""

    reason: str  # of the Event
    problem: str  # follows "3 records"
    remedy: str = ""
    is_loss: bool = False  # part of the record would not reach the model, so it refuses the job


@dataclass
class Tally:
    """How many records have a finding, and where the first of them is."""

    finding: Finding
    first: str
    count: int


@dataclass
class Findings:
    """The findings of many records."""

    tallies: list[Tally] = field(default_factory=list)

    def add(self, findings: Iterable[Finding], where: str, count: int = 1) -> None:
        for finding in findings:
            similar = [tally for tally in self.tallies if tally.finding.reason == finding.reason]
            if tally := next((tally for tally in similar if tally.finding == finding), None):
                tally.count += count
            elif len(similar) < _MAX_KINDS:
                self.tallies.append(Tally(finding, where, count))

    def merge(self, later: "Findings") -> None:
        for tally in later.tallies:
            self.add([tally.finding], tally.first, tally.count)

    def notices(self, setting: str, total: int) -> list[records.Notice]:
        """Return a warning for each finding, among the `total` records of a setting's data."""
        return [
            records.Notice(
                tally.finding.reason,
                f"{tally.count:,} of {total:,} records in {setting} {tally.finding.problem} "
                f"(the first: {tally.first}). {tally.finding.remedy}".strip(),
                warning=True,
            )
            for tally in self.tallies
        ]


def refuse_losses(findings: Iterable[Finding], workload: str) -> None:
    """Raise BadRecord if part of the record would not reach the model."""
    for finding in findings:
        if finding.is_loss:
            raise BadRecord(
                f"records such as this one {finding.problem}. {finding.remedy} To train on what "
                f"is left of them, set {workload}.data.allowDropped"
            )
