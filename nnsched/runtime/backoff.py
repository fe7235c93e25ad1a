"""When to try again what has failed. It has no clock or lock of its own."""

from nnsched.core.errors import Error

FIRST_DELAY, LONGEST_DELAY = 1.0, 60.0


class Backoff:
    def __init__(self) -> None:
        self.error: Error | None = None
        """The last failure; None while all is well."""
        self._delay = self._until = 0.0
        self._probing = False

    def fail(self, error: Error, now: float) -> None:
        """Only a new try lengthens the delay, not each of the requests that were in flight together."""
        if self.error is None:
            self._delay = FIRST_DELAY
        elif self._probing or now >= self._until:
            self._delay = min(2 * self._delay, LONGEST_DELAY)
        self.error = Error(str(error), error.code)  # A traceback would keep a caller's arrays alive.
        self._until, self._probing = now + self._delay, False

    def objection(self, now: float) -> Error | None:
        return self.error if now < self._until else None

    def probe(self, now: float) -> None:
        """Holds others off for a while longer, so that only one pays if it still fails."""
        self._until, self._probing = now + self._delay, True
