"""Start real training processes, and kill them."""

import functools
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.fork_server import Server

# Each server is forked from the one before, and imports more.
PRELOADS = {
    "base": ["numpy.random", "onnx", "onnx_ir", "onnxruntime", "rich.table", "typer"],
    "torch": ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.run", "numba"],
    "frameworks": ["onnxscript", "lightning", "transformers.trainer", "peft"],
}


@functools.cache
def server(preload):
    names = list(PRELOADS)
    position = names.index(preload)
    popen = server(names[position - 1]).popen if position else subprocess.Popen
    return Server.importing(PRELOADS[preload], popen)


def _preload_for(script, args):
    text = Path(script).read_text("utf-8") if str(script).endswith(".py") else str(args[:1])
    return "frameworks" if "lightning" in text or "transformers" in text else "torch"


@contextmanager
def started(script, *args, ranks=0, preload="auto", fork_children=False, **options):
    """Yield a process in a session of its own: the script, or torchrun with that many ranks.

    It is forked from the server that `preload` names, or is a new interpreter if that is None.
    With `fork_children`, the Python processes that it starts itself are forked too.
    """
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [sys.executable, *(launcher if ranks else []), *map(str, (script, *args))]
    preload = _preload_for(script, args) if preload == "auto" else preload
    if preload and (ranks or fork_children):
        options["env"] = {**options.get("env", os.environ), "FORK_CHILDREN": "1"}
    with (
        tempfile.TemporaryFile("w+") as errors,
        (server(preload).popen if preload else subprocess.Popen)(
            command,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
            **options,
        ) as process,
    ):
        process.errors = lambda: (errors.seek(0), errors.read())[1]
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """SIGKILL a process and all below it, as a preempted machine would."""
    if process.poll() is None:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]
        for member in family:
            with suppress(ProcessLookupError):
                os.kill(member.pid, signal.SIGKILL)
        process.wait()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                while member.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)


def run(script, *args, status=0, input=None, **options):
    """Run to the end, and return a CompletedProcess. A `status` of None accepts any."""
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with started(script, *args, **options) as process:
        output = process.communicate(input, timeout=600)[0]
        assert status in (None, process.returncode), process.errors()
        return subprocess.CompletedProcess(args, process.returncode, output, process.errors())


def finish(script, *args, **options):
    """Run to the end, and return what was printed."""
    return run(script, *args, **options).stdout


def wait_for(process, prefix, count=1):
    """Read lines until `count` of them have begun with `prefix`, and return the last."""
    for line in process.stdout:
        count -= line.startswith(prefix)
        if not count:
            return line
    raise AssertionError(f"the process ended early:\n{process.errors()}")
