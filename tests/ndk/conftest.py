import pytest

from tests.ndk import client


@pytest.fixture(scope="module")
def drivers():
    """The library's devices, by name."""
    with client.devices("hidl-1.0, hidl-1.2,aidl-4") as devices:
        yield {each.name: each for each in devices}
