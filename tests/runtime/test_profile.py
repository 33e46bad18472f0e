import csv
import json

from relay_sparse.runtime.profile import KernelTime, Report

REPORT = Report(
    [
        KernelTime("add", 1.0, "ADD#0"),
        KernelTime("conv", 6.0, "=cmd()[bold]\x1b[2J", "sparse"),
        KernelTime("add", 3.0, "ADD#2"),
    ]
)


def test_the_table_adds_up_repeated_kernels_and_shows_text_as_it_is():
    assert [line.split() for line in REPORT.table().splitlines()[2:]] == [
        ["conv", r"=cmd()[bold]\x1b[2J", "sparse", "6.0", "60.0", "1"],
        ["add", "ADD#0", "ADD#2", "4.0", "40.0", "2"],
        ["Total", "10.0", "100.0", "3"],
    ]


def test_csv_cells_are_not_formulas():
    rows = list(csv.DictReader(REPORT.csv().splitlines()))
    assert [row["operators"] for row in rows] == ["ADD#0", r"'=cmd()[bold]\x1b[2J", "ADD#2"]
    assert [float(row["microseconds"]) for row in rows] == [1, 6, 3]


def test_json_round_trip_and_trace():
    assert Report.from_json(REPORT.json()) == REPORT
    events = json.loads(REPORT.chrome_trace())["traceEvents"]
    assert [(event["ph"], event["ts"]) for event in events] == list(
        zip("BEBEBE", [0, 1, 1, 7, 7, 10], strict=True)
    )
