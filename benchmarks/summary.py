"""What a call of the suite prints last."""

from collections.abc import Mapping, Sequence

from benchmarks.report.tables import result_tables
from pvminer_fast.planning.results import Result


def print_summary(rows: Sequence[Result], outcomes: Mapping[str, str]) -> None:
    for table in result_tables(rows):
        cells = [table.columns, *([line.get(column, "") for column in table.columns] for line in table.lines)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        print(f"\n{table.title}")
        for line in cells:
            print("  ".join(map(str.ljust, line, widths)).rstrip())
    print()
    for outcome in dict.fromkeys(outcomes.values()):
        print(f"{outcome}: {', '.join(name for name in outcomes if outcomes[name] == outcome)}")
