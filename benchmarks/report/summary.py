"""What a call of the suite prints last."""

from collections.abc import Mapping, Sequence

from benchmarks.report.tables import result_tables
from pvminer_fast.commands.plan_tables import print_columns
from pvminer_fast.planning.results import Result


def print_summary(rows: Sequence[Result], outcomes: Mapping[str, str]) -> None:
    print()
    for table in result_tables(rows):
        print(table.title)
        print_columns(table.columns, table.cells)
    for outcome in dict.fromkeys(outcomes.values()):
        print(f"{outcome}: {', '.join(name for name in outcomes if outcomes[name] == outcome)}")
