"""Hear a scheduler's warning that the job is about to end, so that the run can save first."""

import os
import signal
import threading
import traceback
from typing import Any, Self


class Termination:
    """Notes SIGTERM while it is entered, and Slurm's SIGUSR1 unless the program handles that.

    Only the main thread can handle signals. In another, nothing is ever requested.
    """

    STATUS = 128 + signal.SIGTERM

    def __init__(self, *, take_over: bool = True) -> None:
        """With `take_over`, a handler that the program has for SIGTERM is put aside meanwhile."""
        self.requested = False
        self._take_over = take_over
        self._pid = os.getpid()
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        for number in signal.SIGTERM, getattr(signal, "SIGUSR1", None):
            is_ours = number == signal.SIGTERM and self._take_over
            if number is not None and (is_ours or signal.getsignal(number) == signal.SIG_DFL):
                self._before[number] = signal.signal(number, self._note) or signal.SIG_DFL
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        self.requested = True
        if number == signal.SIGTERM and os.getpid() != self._pid:
            # A forked child has inherited this handler, and `Pool.terminate` waits for it to die.
            signal.signal(number, self._before[number])
            signal.raise_signal(number)


def is_clean_exit(error: BaseException) -> bool:
    """Recognise `sys.exit(0)`, but not from a signal's handler, which may interrupt an update."""
    if not isinstance(error, SystemExit) or error.code:
        return False
    handlers = {getattr(signal.getsignal(n), "__code__", None) for n in signal.valid_signals()}
    return not any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
