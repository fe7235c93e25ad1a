import pytest

import nnsched
from nnsched.devices import CpuDevice, ReferenceDevice


@pytest.fixture(scope="module", params=[ReferenceDevice, CpuDevice], ids=["reference", "cpu"])
def runtime(request):
    with nnsched.Runtime([request.param()], strict=True) as runtime:
        yield runtime


@pytest.fixture
def run(runtime):
    """Runs a file's bytes once on the device under test."""

    def run(data, inputs, **options):
        net = runtime.compile_sync(nnsched.load(data, **options))
        try:
            return net.run_sync(*inputs)
        finally:
            net.close()

    return run
