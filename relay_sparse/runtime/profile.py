"""Time per kernel, as a table, CSV, JSON or a Chrome trace."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from rich.table import Table

from . import text


@dataclass(frozen=True)
class KernelTime:
    name: str
    microseconds: float
    operators: str = ""  # The TFLite operators that the kernel computes, as "CONV_2D#3 ADD#4".
    method: str = ""
    outputs: str = ""
    count: int = 1


@dataclass(frozen=True)
class Report:
    """One entry in `calls` per kernel call, in the order that they ran."""

    calls: Sequence[KernelTime]

    @property
    def total_microseconds(self) -> float:
        return sum(call.microseconds for call in self.calls)

    def table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> str:
        """`aggregate` adds up the calls to one kernel with outputs of one shape."""
        return text.render(self.rich_table(sort, aggregate, col_sums))

    def rich_table(self, sort: bool = True, aggregate: bool = True, col_sums: bool = True) -> Table:
        calls = self._aggregated() if aggregate else list(self.calls)
        if sort:
            calls.sort(key=lambda call: -call.microseconds)
        if col_sums:
            count = sum(call.count for call in calls)
            calls.append(KernelTime("Total", self.total_microseconds, count=count))
        headers = ["Kernel", "Operators", "Method", "Time (us)>", "Time (%)>", "Calls>", "Outputs"]
        rows = [
            [
                call.name,
                call.operators,
                call.method,
                f"{call.microseconds:.1f}",
                f"{self.percent(call.microseconds):.1f}",
                call.count,
                call.outputs,
            ]
            for call in calls
        ]
        return text.table(headers, rows)

    def percent(self, microseconds: float) -> float:
        return 100 * microseconds / (self.total_microseconds or 1)

    def csv(self) -> str:
        result = io.StringIO()
        writer = csv.writer(result, lineterminator="\n")
        writer.writerow(KernelTime.__dataclass_fields__)
        writer.writerows(map(text.spreadsheet_cell, asdict(call).values()) for call in self.calls)
        return result.getvalue()

    def json(self) -> str:
        calls = [asdict(call) for call in self.calls]
        return json.dumps({"calls": calls, "total_microseconds": self.total_microseconds}, indent=2)

    @classmethod
    def from_json(cls, serialized: str) -> "Report":
        return cls([KernelTime(**call) for call in json.loads(serialized)["calls"]])

    def chrome_trace(self) -> str:
        """The calls laid end to end, for chrome://tracing or Perfetto."""
        events, clock = [], 0.0
        for call in self.calls:
            event = {"name": call.name, "pid": 1, "tid": 1}
            events.append(event | {"ph": "B", "ts": clock, "args": {"operators": call.operators}})
            clock += call.microseconds
            events.append(event | {"ph": "E", "ts": clock})
        return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})

    def __str__(self) -> str:
        return self.table()

    def _aggregated(self) -> list[KernelTime]:
        groups: dict[tuple[str, str], KernelTime] = {}
        for call in self.calls:
            if earlier := groups.get((call.name, call.outputs)):
                labels = [*earlier.operators.split(), *call.operators.split()]
                call = replace(
                    call,
                    microseconds=earlier.microseconds + call.microseconds,
                    operators=" ".join(dict.fromkeys(labels)),
                    count=earlier.count + call.count,
                )
            groups[call.name, call.outputs] = call
        return list(groups.values())
