"""Write runs through the store alone, with arrays for weights."""

import json
import os
from contextlib import ExitStack, closing, contextmanager

from typer.testing import CliRunner

from netwright.archive._internal import Snapshot
from netwright.cli._app import app
from netwright.store._internal import Contents, Directory, Retention, Writer


@contextmanager
def running(place, kind="steps", *, incremental=False, resumed_at=None, **retention):
    """Yield `save(step, state, ...)`. For a Trainer, `files` are written beside the archive."""
    directory = Directory(str(place), kind)
    with ExitStack() as stack:
        stack.enter_context(directory.claimed())
        options = {"incremental": incremental, "resumed_at": resumed_at}
        writer = stack.enter_context(closing(Writer(directory, Retention(**retention), **options)))

        def save(step, state, *, name=None, files=None, **facts):
            name = name or directory.name_of(step)
            if files is not None:
                directory.clear(name)
                os.mkdir(directory.path(name))
                for file, data in files.items():
                    with open(directory.path(f"{name}/{file}"), "wb") as opened:
                        opened.write(data)
            writer.begin(name, Contents({"archive": Snapshot(state)}, step, **facts))
            writer.wait()
            return directory.path(name)

        yield save


def command(*words, status=0):
    """Run the command line in this process, and return what it printed."""
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in words else result.stdout
