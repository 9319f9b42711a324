"""Start Python processes in milliseconds, by forking one that has imported torch and done no maths.

A forked process is as real as any: the caller's child, with its own session, streams, random seeds
and exit. It imports netwright afresh. It shares the server's hash seed, and does not see variables
that a library reads on import (apart from OMP_NUM_THREADS): start a cold process to test those.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import inspect
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import types

_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child


class Server:
    """The near end of a server, which runs until this process is gone."""

    def __init__(self, channel):
        self._channel, self._lock = channel, threading.Lock()

    @classmethod
    def importing(cls, modules, popen=subprocess.Popen):
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with far:
            server = cls(near)
            command = [sys.executable, "-P", __file__, *modules]
            server.process = popen(command, stdin=far, start_new_session=True)
        return server

    def popen(self, command, **options):
        """`subprocess.Popen` for a command that begins with `sys.executable`."""
        return self.popen_class()(command, **options)

    def popen_class(self):
        return type("Popen", (subprocess.Popen,), {"_execute_child": self._starter()})

    def _starter(self):
        def start(process, *args):
            given = inspect.signature(_execute_child).bind(process, *args).arguments
            if given["shell"] or given["args"][0] != sys.executable or given["pass_fds"]:
                return _execute_child(process, *args)
            ends = [given[name] for name in ("p2cread", "c2pwrite", "errwrite")]
            request = {
                "arguments": list(map(os.fspath, given["args"][1:])),
                "cwd": os.path.abspath(given["cwd"] or "."),
                "env": {k: os.fspath(v) for k, v in (given["env"] or os.environ).items()},
                "session": given["start_new_session"],
            }
            streams = [number if end == -1 else end for number, end in enumerate(ends)]
            process.pid, process._child_created = self._fork(request, streams), True
            process._close_pipe_fds(*args[10:16])

        return start

    def _fork(self, request, streams):
        # The server forks twice and drops the middle process. A subreaper adopts the orphan.
        prctl = ctypes.CDLL(None).prctl
        with self._lock:
            prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
            try:
                socket.send_fds(self._channel, [json.dumps(request).encode()], streams)
                return int(self._channel.recv(32))
            finally:
                prctl(_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _serve(channel):
    """Answer requests. Only a forked process returns, with the arguments that it is to run."""
    gc.freeze()  # or each collection walks all that was imported, and copies its pages
    while True:
        message, streams, *_ = socket.recv_fds(channel, 1 << 20, 3)
        if not message:
            os._exit(0)
        reader, writer = os.pipe()
        if not (middle := os.fork()):
            if os.fork():
                os._exit(0)
            channel.close()
            request = json.loads(message)
            if request["session"]:
                os.setsid()
            os.write(writer, b"%d" % os.getpid())
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for descriptor in reader, writer, *streams:
                os.close(descriptor)
            return _become(request)
        os.waitpid(middle, 0)
        channel.send(os.read(reader, 32))
        for descriptor in reader, writer, *streams:
            os.close(descriptor)


def _become(request):
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    tempfile.tempdir = None
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        if threads := os.environ.get("OMP_NUM_THREADS"):
            torch.set_num_threads(int(threads))
    if os.environ.pop("FORK_CHILDREN", None):
        near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not os.fork():
            near.close()
            os.setsid()
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            return _serve(far)
        far.close()
        subprocess.Popen._execute_child = Server(near)._starter()
    return request["arguments"]


def _run(arguments):
    """Do what `python ARGUMENTS` does."""
    flags = []
    while arguments[0] in ("-u", "-P"):
        flags.append(arguments.pop(0))
    by_line = "-u" in flags or os.environ.get("PYTHONUNBUFFERED") or os.isatty(1)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = open(1, "w", 1 if by_line else -1, closefd=False)  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    first, *rest = arguments
    here = {"-m": os.getcwd(), "-c": ""}.get(first, os.path.dirname(os.path.realpath(first)))
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [*([] if "-P" in flags else [here]), *paths]
    sys.orig_argv = [sys.executable, *flags, *arguments]
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-m":
        sys.argv = rest
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        sys.argv, main.__file__ = arguments, os.path.abspath(first)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


def _run_and_exit(arguments):
    """End as an interpreter does, but without the second that it takes to unload torch."""
    status = 1
    try:
        _run(arguments)
        status = 0
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            status = stop.code or 0
        else:
            print(stop.code, file=sys.stderr)
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    if status == -signal.SIGINT:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)
    os._exit(status)


if __name__ == "__main__":
    # ONNX Runtime's telemetry has a thread, which a forked process would wait for at its exit.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for module in sys.argv[1:]:
        importlib.import_module(module)
    _run_and_exit(_serve(socket.socket(fileno=os.dup(0))))
