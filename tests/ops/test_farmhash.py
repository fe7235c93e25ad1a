import numpy as np
import pytest

from nnsched.ops.farmhash import fingerprint64

# Of bytes(range(length)), from pyfarmhash 0.5.1, on each side of every change of method.
KNOWN = {
    4: 0x82BFFD898958E540,
    7: 0xA2E0BFF20DB0A6A1,
    8: 0xAD5A13E1E8E93B98,
    16: 0x0EFD25A0A34156D4,
    17: 0xBBB6A6F8F20D1F1C,
    32: 0x1A9D8199972CDF49,
    33: 0xE8756EC1CB75524E,
    64: 0xF58504BB53DECC4B,
    65: 0xC6A3282C3E793DBE,
    128: 0x1C484C95F0EA5DD3,
    129: 0xCE8BA3741121083E,
    200: 0x074C7FCC26D66FB3,
}


@pytest.mark.parametrize("length", KNOWN)
def test_known_fingerprints(length):
    keys = np.stack([np.zeros(length), np.arange(length)]).astype(np.uint8)
    assert fingerprint64(keys)[1] == KNOWN[length]
