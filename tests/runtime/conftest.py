import pytest

from nnsched import Runtime
from tests.fakes import FakeDevice


@pytest.fixture
def device():
    return FakeDevice("cpu")


@pytest.fixture
async def open_runtime():
    """Makes runtimes that are closed after the test, in another task than the test's own."""
    runtimes = []

    def make(*devices, **options):
        runtimes.append(Runtime(devices, **options))
        return runtimes[-1]

    yield make
    for runtime in runtimes:
        for device in runtime.devices:
            if isinstance(device, FakeDevice):
                device.go.set()
        await runtime.aclose()


@pytest.fixture
def runtime(open_runtime, device):
    return open_runtime(device)
