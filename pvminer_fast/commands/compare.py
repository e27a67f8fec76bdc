"""`compare`."""

import typer

from pvminer_fast.commands.options import ConfigFile, Overrides
from pvminer_fast.config import load_config

app = typer.Typer()


@app.command()
def compare(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train and score objectives, ablations and seeds side by side, resuming where it stopped."""
    from pvminer_fast.commands.tables import print_table, print_timing
    from pvminer_fast.pipeline.compare import compare as compare_arms
    from pvminer_fast.pipeline.comparison_views import NOTE, tables

    settings = load_config(config, overrides or ())
    for heading, own in tables(compare_arms(settings)):
        print(heading)
        for table in own:
            print_table(*table)
    print(NOTE)
    print_timing(settings.output_dir)
    print(f"Tables and plot: {settings.output_dir / 'comparison.md'}")
