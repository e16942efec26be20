"""Ctrl-C, pressed by a timer or at each place where Python can take it."""

import contextlib
import itertools
import os
import signal
import sys
import threading
import warnings

import numpy as np
import pytest

needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer")
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def at_random_moments(work, count, longest):
    """Interrupt a loop of `work` so many times. Each error is kept, as a notebook keeps one."""
    armed, errors = False, []

    def press(*_):
        if armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, press)
    try:
        for delay in np.random.default_rng(0).uniform(1e-6, longest, count):
            try:
                armed = True
                # The timer repeats, since Python drops a signal that strikes in a finalizer.
                signal.setitimer(signal.ITIMER_REAL, delay, 0.25)
                while True:
                    work()
            except KeyboardInterrupt as error:
                armed = False
                errors[:] = [error]
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def at_every_moment(work, step=1):
    """Interrupt `work` on entering its first function or leaving its first C call, and so on."""
    for moment in itertools.count(0, step):
        events, errors = itertools.count(), []

        def press(frame, event, argument, moment=moment, events=events):
            ours = "anygpu" in frame.f_globals.get("__name__", "")
            if ours and event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt

        try:
            sys.setprofile(press)
            work()
        except KeyboardInterrupt as error:
            errors.append(error)
        finally:
            sys.setprofile(None)
        if next(events) <= moment:
            assert moment, "nothing was interrupted"
            return
        yield


def in_another_thread(function):
    """Its result, or its error. A thread that hangs is a failure."""
    outcome = []

    def run():
        try:
            outcome.append((function(), None))
        except Exception as error:
            outcome.append((None, error))

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(120)
    assert outcome, "the thread hangs"
    ((result, error),) = outcome
    if error:
        raise error
    return result


def holds_in_a_child(check):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        status = 1
        with contextlib.suppress(BaseException):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            status = int(not check())
        os._exit(status)
    return os.waitpid(child, 0)[1] == 0
