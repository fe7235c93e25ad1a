import numpy as np
import pytest

from nnsched.core.errors import BadDataError
from nnsched.memory.pools import ConstantPoolBuilder, Location, MutablePoolBuilder, array_at
from nnsched.memory.preference import MemoryPreference


def test_androids_layout():
    builder = MutablePoolBuilder(pool=3)
    for length, alignment, padding, offset, extra, size in [
        (10, 64, 64, 0, 54, 64),
        (100, 64, 1, 64, 0, 164),
        (4, 16, 1, 176, 0, 180),
    ]:
        assert builder.append(length, MemoryPreference(alignment, padding)) == Location(
            3, offset, length, extra
        )
        assert builder.size == size
    assert builder.finish().size == 180


def test_addresses_meet_an_alignment_above_the_page_size():
    builder = MutablePoolBuilder()
    builder.append(3)
    location = builder.append(8, MemoryPreference(1 << 20, 1))
    for memory in [builder.finish() for _ in range(4)]:
        assert array_at(memory, location, np.float32, (2,)).ctypes.data % (1 << 20) == 0


def test_what_aborts_android_is_an_error_and_changes_nothing():
    builder = MutablePoolBuilder()
    with pytest.raises(BadDataError, match="at least one"):
        builder.finish()
    with pytest.raises(BadDataError, match="positive length"):
        builder.append(0)
    with pytest.raises(BadDataError, match="power of two"):
        builder.append(4, MemoryPreference(48, 1))
    with pytest.raises(BadDataError, match="padded length"):
        builder.append(2**32 - 1, MemoryPreference(16, 64))
    assert builder.append(2**32 - 1).offset == 0
    with pytest.raises(BadDataError, match="offset"):
        builder.append(1)
    assert builder.size == 2**32 - 1


def test_constants_are_copied_at_finish():
    first, second = np.zeros(5, np.int8), np.arange(6, dtype=np.float32).reshape(2, 3).T
    builder = ConstantPoolBuilder(pool=1)
    locations = builder.append(first), builder.append(second)
    assert locations == (Location(1, 0, 5, 0), Location(1, 16, 24, 0))
    first[:] = 1
    memory = builder.finish()
    first[:] = 2
    assert array_at(memory, locations[0], np.int8, (5,)).tolist() == [1] * 5
    np.testing.assert_array_equal(array_at(memory, locations[1], np.float32, (3, 2)), second)
    with pytest.raises(BadDataError, match="does not fit"):
        array_at(memory, locations[0], np.int8, (6,))
