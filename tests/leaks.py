"""Finds what a runtime leaves behind: threads, descriptors, runs, and exceptions that were only logged."""

import gc
import logging
import os
import threading
from contextlib import contextmanager
from pathlib import Path

from nnsched.devices import Request
from nnsched.runtime.engine.run import Run


@contextmanager
def logging_no_traceback():
    """An exception in a callback has no caller to reach, so the log is where it shows."""
    log, crashes = logging.getLogger("nnsched"), []

    def keep_crashes(record):
        if record.exc_info:
            crashes.append(record.exc_info[1])
        return False

    log.addFilter(keep_crashes)
    try:
        yield
    finally:
        log.removeFilter(keep_crashes)
        if crashes:
            raise AssertionError("the runtime logged an exception") from crashes[0]


@contextmanager
def leaking_nothing():
    threads, descriptors = set(threading.enumerate()), _descriptors()
    yield
    gc.collect()
    assert set(threading.enumerate()) <= threads, f"threads leaked: {set(threading.enumerate()) - threads}"
    assert _descriptors() <= descriptors, f"descriptors leaked: {_descriptors() - descriptors}"


def _descriptors():
    return {each.name for each in Path("/proc/self/fd").iterdir() if each.exists()}


def runs_alive():
    gc.collect()
    return sum(type(each) in (Run, Request) for each in gc.get_objects())


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
