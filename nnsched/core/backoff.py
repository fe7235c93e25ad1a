"""When to try again what has failed. It has no clock or lock of its own."""

from nnsched.core.errors import Error

FIRST_DELAY, LONGEST_DELAY = 1.0, 60.0


class Backoff:
    """A delay that doubles each time that a new try fails."""

    def __init__(self) -> None:
        self.error: Error | None = None
        """The last failure; None while all is well."""
        self.delay = self._until = 0.0
        self._probing = False

    def fail(self, error: Error, now: float) -> None:
        """Only a new try lengthens the delay, not each of the requests that were in flight together."""
        if self.error is None:
            self.delay = FIRST_DELAY
        elif self._probing or now >= self._until:
            self.delay = min(2 * self.delay, LONGEST_DELAY)
        self.error = Error(str(error), error.code)  # A traceback would keep a caller's arrays alive.
        self._until, self._probing = now + self.delay, False

    def objection(self, now: float) -> Error | None:
        """The last failure, if it is too soon to try again."""
        return self.error if now < self._until else None

    def probe(self, now: float) -> None:
        """Holds others off for a while longer, so that only one pays if it still fails."""
        self._until, self._probing = now + self.delay, True
