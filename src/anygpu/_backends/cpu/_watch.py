"""Lets Ctrl-C end a kernel that never would. Python handles a signal only outside native code."""

import contextlib
import ctypes
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait

_GRACE = 1.0  # seconds in which an interrupted kernel may still finish, and leave whole results


class Watch:
    """The flag that such kernels test in each turn of a `while` loop."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int32()
        self.argument = struct.pack("Q", ctypes.addressof(self._flag))

    def run(self, work: Callable[[], None]) -> None:
        """Run kernels on another thread, so that this one hears signals, and wait for them."""
        self._flag.value = 0
        if threading.current_thread() is not threading.main_thread():
            return work()
        outcome: Future[None] = Future()
        try:
            threading.Thread(target=_settle, args=(outcome, work), daemon=True).start()
            while not wait([outcome], 0.1).done:  # on Windows, an endless wait hides signals
                pass
        finally:
            deadline = time.monotonic() + _GRACE
            while not (outcome.cancel() or outcome.done()):
                # The kernel still writes to memory that the caller may free, so it must end first.
                with contextlib.suppress(KeyboardInterrupt):
                    self._flag.value = time.monotonic() > deadline
                    time.sleep(0.001)
        return outcome.result()


def _settle(outcome: Future[None], work: Callable[[], None]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            work()
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)
