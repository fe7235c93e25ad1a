from nnsched.devices.remote.link import Link
from nnsched.devices.remote.replicas import ReplicaConfig, ReplicaSet
from tests.devices.hosting.puppet import until
from tests.fakes import PATIENCE


class Stub(Link):
    """A driver that answers every call at once, or is lost at the first."""

    def __init__(self, *, lives):
        super().__init__()
        self.lives = lives

    def send_call(self, answer, data, arrays):
        if self.lives:
            self.answered(answer.number, None, "answer")
        else:
            self.kill()

    def kill(self):
        self.lose("was ended")

    close, send_run, tell = kill, None, None


def test_a_replica_that_is_lost_while_it_starts_is_replaced():
    links = [Stub(lives=each) for each in (False, True, True)]
    replica_set = ReplicaSet(ReplicaConfig(iter(links).__next__, (), replicas=2, hang_timeout=None))
    try:
        assert replica_set.start() == "answer"
        until(lambda: replica_set.serving == (links[1], links[2]), PATIENCE)
    finally:
        replica_set.close()
