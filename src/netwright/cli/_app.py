"""Gather the commands, and turn a refusal into one message and exit status 1."""

import io
import logging
import signal
import sys
import warnings
from typing import Annotated

import typer

import netwright
from netwright.cli import _any_file, _check, _edits, _export
from netwright.cli._terminal import LogHandler, note
from netwright.errors import NetwrightError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _commands in (_check, _any_file, _export, _edits):
    app.add_typer(_commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"netwright {netwright.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log what is read and written.")
    ] = False,
) -> None:
    """Inspect, edit, convert and shrink archives, ONNX models and Caffe2 nets.

    Exit status: 0 for success, 1 for a refusal or a difference, 2 for wrong usage.
    """
    if verbose:
        logger = logging.getLogger("netwright")
        logger.setLevel(logging.INFO)
        logger.addHandler(LogHandler())


def main() -> None:
    """Run the command line."""
    warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
    if isinstance(sys.stdout, io.TextIOWrapper):  # spell out what its encoding lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="netwright")
    except NetwrightError as error:
        note(f"error: {error}")
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:  # typer's answer to Ctrl-C
            note("error: interrupted")
        raise
