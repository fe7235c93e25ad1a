"""A runtime's open nets, and the counts that its closed ones left."""

import threading

from nnsched.core.errors import Error
from nnsched.runtime.launcher import Launcher
from nnsched.runtime.statistics import ModelStatistics


class Roster:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: set[Launcher] = set()
        self._past: dict[str, ModelStatistics] = {}

    def add(self, launcher: Launcher) -> None:
        with self._lock:
            self._open.add(launcher)

    def retire(self, launcher: Launcher) -> None:
        final = launcher.admission.statistics()
        with self._lock:
            self._open.remove(launcher)
            self._past[launcher.name] = self._past.get(launcher.name, ModelStatistics()) + final

    def open(self) -> list[Launcher]:
        with self._lock:
            return list(self._open)

    def statistics(self) -> dict[str, ModelStatistics]:
        with self._lock:
            launchers, models = list(self._open), dict(self._past)
        for each in launchers:
            models[each.name] = models.get(each.name, ModelStatistics()) + each.admission.statistics()
        return models

    def orphan(self, error: Error) -> None:
        """In the child of a fork."""
        self._lock = threading.Lock()
        for launcher in self._open:
            launcher.orphan(error)
