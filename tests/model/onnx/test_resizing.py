import numpy as np
import pytest

import nnsched
from nnsched.devices import CpuDevice, ReferenceDevice
from tests.onnx_files import onnx_file


@pytest.mark.parametrize("device", [CpuDevice, ReferenceDevice])
@pytest.mark.parametrize("attrs", ['mode = "cubic"', 'mode = "linear", antialias = 1'])
def test_integers_are_rounded_once_and_saturate(attrs, device):
    def resized(x):
        name = "uint8" if x.dtype == np.uint8 else "float"
        text = f"({name}[1, 2, 9, 11] x) => (y) {{ y = Resize <{attrs}> (x, , , sizes) }}"
        return runtime.compile_sync(nnsched.load(onnx_file(text, 20, sizes=[1, 2, 7, 17]))).run_sync(x)[0]

    x = np.random.default_rng(0).choice(np.uint8([0, 101, 255]), (1, 2, 9, 11))
    with nnsched.Runtime([device()]) as runtime:
        actual, exact = resized(x), resized(x.astype(np.float32))
    np.testing.assert_array_equal(actual, np.rint(exact).clip(0, 255).astype(np.uint8), strict=True)
