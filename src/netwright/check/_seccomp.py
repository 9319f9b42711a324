"""Have Linux report each change to a file before it is made, by whatever library or program.

A seccomp filter holds the system call until its paths are in the journal. The filter belongs to one
thread, and to the processes that it starts. See seccomp_unotify(2).
"""

import ctypes
import os
import platform
import re
import select
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from netwright.check._journal import WRITING, keep, keep_tree


class _Call(NamedTuple):
    keep: Callable[..., None]
    arguments: str  # "p" is a path, "d" the folder that the next is relative to, "f" open's flags


_follow = partial(keep, follow=True)
_CALLS = {
    2: _Call(_follow, "pf"),  # open
    257: _Call(_follow, "dpf"),  # openat
    85: _Call(_follow, "p"),  # creat
    76: _Call(_follow, "p"),  # truncate
    90: _Call(_follow, "p"),  # chmod
    **dict.fromkeys([268, 452], _Call(_follow, "dp")),  # fchmodat, fchmodat2
    **dict.fromkeys([83, 84, 87], _Call(keep, "p")),  # mkdir, rmdir, unlink
    **dict.fromkeys([258, 263], _Call(keep, "dp")),  # mkdirat, unlinkat
    **dict.fromkeys([86, 88], _Call(keep, "-p")),  # link, symlink
    265: _Call(keep, "--dp"),  # linkat
    266: _Call(keep, "-dp"),  # symlinkat
    82: _Call(keep_tree, "pp"),  # rename
    **dict.fromkeys([264, 316], _Call(keep_tree, "dpdp")),  # renameat, renameat2
}
_X86_64 = 0xC000003E
_SECCOMP, _SET_FILTER, _NEW_LISTENER = 317, 1, 8
_NO_NEW_PRIVILEGES = 38
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_CURRENT_FOLDER = -100

# An instruction of BPF: its code, how many to skip if its test holds and if not, and its operand.
_instruction = struct.Struct("HBBI").pack
_LOAD, _EQUALS, _HAS_BITS = 0x20, 0x15, 0x45
_ALLOW = _instruction(0x06, 0, 0, 0x7FFF0000)
_NOTIFY = _instruction(0x06, 0, 0, 0x7FC00000)


@contextmanager
def watched_thread(journal: Path) -> Iterator[Executor]:
    """Yield a thread to start processes from. They are watched where the kernel offers that."""
    is_over = threading.Event()
    with ThreadPoolExecutor(1) as watched, ThreadPoolExecutor(1) as server:
        if (listener := watched.submit(_listen).result()) >= 0:
            server.submit(_serve, listener, journal, is_over)
        try:
            yield watched
        finally:
            is_over.set()


def _listen() -> int:
    """Put the filter on this thread. Return its listener, or -1."""
    release = [*map(int, re.findall(r"\d+", platform.release()))]
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or release < [5, 5]:
        return -1
    code = _instruction(_LOAD, 0, 0, 4) + _instruction(_EQUALS, 1, 0, _X86_64) + _ALLOW
    code += _instruction(_LOAD, 0, 0, 0)
    for number, call in _CALLS.items():
        body = _NOTIFY
        if "f" in call.arguments:
            flags = _instruction(_LOAD, 0, 0, 16 + 8 * call.arguments.index("f"))
            body = flags + _instruction(_HAS_BITS, 0, 1, WRITING) + _NOTIFY + _ALLOW
        code += _instruction(_EQUALS, 0, len(body) // 8, number) + body
    buffer = ctypes.create_string_buffer(code + _ALLOW)
    program = struct.pack("HP", len(buffer) // 8, ctypes.addressof(buffer))
    libc = ctypes.CDLL(None)
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return int(libc.syscall(_SECCOMP, _SET_FILTER, _NEW_LISTENER, program))


def _serve(listener: int, journal: Path, is_over: threading.Event) -> None:
    import fcntl

    with open(listener, "rb"):  # once it is closed, the calls fail
        while not is_over.is_set():
            if not select.select([listener], [], [], 0.05)[0]:
                continue
            with suppress(FileNotFoundError, InterruptedError):  # the caller was killed
                notice = fcntl.ioctl(listener, _RECEIVE, bytes(80))
                ticket, thread, number, *values = struct.unpack("QI4xi12x6Q", notice)
                call = _CALLS[number]
                failure = 0
                try:
                    call.keep(journal, *_paths(thread, call, values))
                except OSError as error:
                    failure = -(error.errno or 1)
                fcntl.ioctl(listener, _SEND, struct.pack("QqiI", ticket, 0, failure, not failure))


def _paths(thread: int, call: _Call, values: list[int]) -> Iterator[str]:
    folder = "cwd"
    for role, value in zip(call.arguments, values, strict=False):
        if role == "d":
            descriptor = ctypes.c_int(value).value
            folder = "cwd" if descriptor == _CURRENT_FOLDER else f"fd/{descriptor}"
        elif role == "p":
            with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
                name = os.pread(memory.fileno(), 4096, value).partition(b"\0")[0]
            start = os.path.realpath(f"/proc/{thread}/{folder}")
            yield os.path.join(start, os.fsdecode(name))
