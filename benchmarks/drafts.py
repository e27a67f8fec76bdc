"""`python -m benchmarks.drafts`: what drafts gain for a trained model's own replies."""

import time
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.harness.command import run_command
from pvminer_fast.annotations.messages import read_messages
from pvminer_fast.commands.tables import print_table
from pvminer_fast.config import PredictConfig
from pvminer_fast.inference.local import LocalModel
from pvminer_fast.inference.replier import Replier
from pvminer_fast.models.source import ModelSource

_COLUMNS = ["Drafts", "Seconds", "Passes", "Tokens fed", "Tokens a row a pass", "Equal replies"]


def run(
    model: Annotated[str, typer.Option(help="A model or adapter that was trained here, and so knows its prompt.")],
    data: Annotated[Path, typer.Option(help="Messages that it was not trained on.")],
    messages: Annotated[int, typer.Option(min=1, help="How many of them to answer.")] = 200,
) -> None:
    """Answer the messages greedily, without drafts and with them. The seconds leave out loading the model."""
    source, prompter = ModelSource.resolve(model), LocalModel(model).prompt.prompter()
    asked, lines, plain = read_messages(data, None)[:messages], [], dict[int, str]()
    for drafts in (False, True):
        replier = Replier(PredictConfig(drafts=drafts))
        list(replier.replies(source, [], prompter))  # loads the model
        start = time.perf_counter()
        outputs = {index: reply.output for index, reply in replier.replies(source, asked, prompter)}
        seconds, counts, plain = time.perf_counter() - start, replier.counts, plain or outputs
        replier.close()
        equal = f"{len(outputs.items() & plain.items())} of {len(asked)}"
        rate = counts["written"] / counts["rows"]
        figures = f"{seconds:.1f}", f"{counts['passes']:,}", f"{counts['fed']:,}", f"{rate:.2f}", equal
        lines.append(["yes" if drafts else "no", *figures])
    print_table(_COLUMNS, lines)


if __name__ == "__main__":
    run_command(run, "python -m benchmarks.drafts")
