"""The queue that the runtime keeps for a device which takes no priorities or deadlines."""

import threading
import time
from functools import partial

from nnsched.core.backlog import Backlog
from nnsched.core.errors import Error
from nnsched.core.fence import Fence
from nnsched.devices.interface import Request


class Turnstile:
    """Lets one request through at a time, since whatever the device holds can no longer be overtaken."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backlog = Backlog[Request]()
        self._turns: dict[Request, Fence] = {}
        self._taken = False

    def enter(self, ticket: Request) -> Fence:
        """Fails if the ticket is stopped or late before its turn. If it succeeds, `leave` must follow."""

        def withdraw(stop: Fence) -> None:
            with self._lock:
                self._backlog.discard(ticket)
                waiting = self._turns.pop(ticket, None)
            if waiting:
                turn.settle(stop.error)

        def forget(_: Fence) -> None:
            if ticket.on_promotion is promote:  # By now it may be with a device, which has set its own.
                ticket.on_promotion = None
            ticket.stop.remove_callback(withdraw)

        turn, promote = Fence(), partial(self._promote, ticket)
        with self._lock:
            ticket.on_promotion = promote
            self._turns[ticket] = turn
            self._backlog.add(ticket, ticket.priority, ticket.deadline)
            taken, self._taken = self._taken, True
        ticket.stop.add_callback(withdraw)
        turn.add_callback(forget)
        if not taken:
            self.leave()
        return turn

    def _promote(self, ticket: Request) -> None:
        with self._lock:
            if ticket in self._turns:
                self._backlog.add(ticket, ticket.priority, ticket.deadline)

    def leave(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._taken = False
                    return
                turn = self._turns.pop(ticket := self._backlog.pop(time.monotonic()))
            try:
                ticket.checkpoint()
            except Error as error:
                turn.settle(error)
            else:
                turn.signal()
                return
