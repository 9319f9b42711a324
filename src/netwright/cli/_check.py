"""The commands that test whether a script resumes bit for bit, and that take over a stock run."""

import dataclasses
import os
import re
import signal
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from netwright._extras import needs_extra
from netwright._wording import count_text, plain
from netwright.cli._terminal import progress, show, show_json
from netwright.errors import CheckpointError, MissingFileError

if TYPE_CHECKING:
    from netwright.check._internal import Report

app = typer.Typer()


@app.command(context_settings={"allow_interspersed_args": False})
def check(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND ...", help="What starts the training.")
    ],
    steps: Annotated[
        int | None,
        typer.Option(
            min=2, help="How many steps to compare. By default 20 to 200, as time allows."
        ),
    ] = None,
    ranks: Annotated[
        str | None,
        typer.Option(
            metavar="N,N,...",
            help="Start the script under torchrun, on the next number of ranks after each kill.",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            min=1, help="Seconds to wait for a step, or a third of that while the script is idle."
        ),
    ] = 120,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Test whether a training script resumes bit for bit, and say what differs if not.

    The script runs for a few steps: twice unbroken, and once killed and resumed at several points.
    Its checkpoints and other files stay as they were. The exit status is 0 only for "exact".
    """
    if ranks is not None and not re.fullmatch(r" *[1-9]\d* *(, *[1-9]\d* *)*", ranks):
        raise typer.BadParameter("give numbers of 1 or more, as in 1,3,2.", param_hint="--ranks")
    counts = [int(count) for count in ranks.split(",")] if ranks else []
    with needs_extra("netwright check"):
        from netwright.check._internal import check as check_script

    for name in "SIGTERM", "SIGHUP":  # an exit ends the script's processes too
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))
    with progress() as update:
        report = check_script(command, steps=steps, ranks=counts, timeout=timeout, progress=update)
    if as_json:
        show_json(dataclasses.asdict(report))
    else:
        show("\n".join(map(plain, _describe(report))))
    raise typer.Exit(report.verdict != "exact")


@app.command()
def adopt(
    run: Annotated[
        str, typer.Argument(help="The Trainer's output_dir, or Lightning's folder of checkpoints.")
    ],
) -> None:
    """Let a run of the stock Trainer or of Lightning continue under netwright's.

    It adds one archive for the newest checkpoint, changes no file, and runs no code from any.
    """
    from netwright.integrations._internal import adopt_lightning, adopt_trainer

    if not os.path.isdir(run):
        raise MissingFileError(f"{run} is not a folder on this machine. Give the run's folder.")
    adopted = adopt_trainer(run) or adopt_lightning(run)
    if adopted is None:
        raise CheckpointError(
            f"{run} holds no whole checkpoint-N folder of the Trainer, and no .ckpt file of "
            "Lightning. Give the folder that the run saved to."
        )
    file, not_held = adopted
    lines = [f"Added {file}. The weights, optimizer, schedule and step go on from there."]
    lines += ["The stock checkpoint did not hold:", *(f"- {what}" for what in not_held)]
    show("\n".join(map(plain, [*lines, "From here on, the run resumes bit for bit."])))


def _describe(report: "Report") -> list[str]:
    if report.verdict == "exact":
        kills = f"step{'s' * (len(report.kills) > 1)} {', '.join(map(str, report.kills))}"
        kills += f", on {', '.join(map(str, report.ranks))} ranks in turn" if report.ranks else ""
        reach = "Later steps were not checked: --steps N goes further."
        epoch = f"An epoch ended at step {report.epoch_end}."
        return [
            f"exact for {count_text(report.steps, 'step')}, killed and resumed after {kills}.",
            ("That is the whole run." if report.finished else reach)
            + f" {epoch if report.epoch_end else 'No end of an epoch was seen.'}",
            *(f"note: {note}" for note in report.notes),
        ]
    runs = "two unbroken runs differ"
    if report.verdict == "differs":
        kill = max((n for n in report.kills if n < (report.step or 0)), default=report.kills[0])
        runs = f"killed and resumed after step {kill}"
        if len(set(report.ranks)) > 1:
            count = count_text(report.ranks[report.kills.index(kill) + 1], "rank")
            runs += f" on {count} in place of {report.ranks[0]}"
        runs += ", the run first differs"
    rank = f" on rank {report.rank}" if report.rank else ""
    values = f" ({' against '.join(report.values)})" if report.values else ""
    return [
        f"{report.verdict}: {runs} at step {report.step}, in {report.entry}{rank}{values}.",
        f"Likely cause: {report.cause}",
    ]
