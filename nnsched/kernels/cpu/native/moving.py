"""Kernels that move bytes: by strides, and by indices."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nnsched.kernels.cpu.native.journal import save
from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import int32_at, int64_at, load, load_scalar, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import I8, I64, Value, constant, joined, splat


class Axis(NamedTuple):
    extent: int
    target: int
    source: int


class Copy(NamedTuple):
    """Copies a run of bytes at each point of three axes, whose strides are in bytes."""

    target: Address
    source: Address
    run_bytes: int
    outer: Axis
    middle: Axis
    inner: Axis


class Gather(NamedTuple):
    """For each of `tables`, copies the rows that the indices name.

    An index is `depth` coordinates, within `extents`. Each `sharing` tables have indices of their own.
    """

    target: Address
    source: Address
    indices: Address
    index_count: int
    tables: int
    sharing: int
    extents: Address
    depth: int
    row_bytes: int


class Update(NamedTuple):
    """Copies a patch to the corner at `starts`. It has a run of bytes at each point of its `outer` axes.

    `axes` has three numbers for each: the target's extent, the patch's, and the target's stride.
    """

    target: Address
    source: Address
    starts: Address
    axes: Address
    rank: int
    outer: int
    runs: int
    run_bytes: int
    journal: Address


class Append(NamedTuple):
    """The target may be the past itself. Both have their rows together in a plane for each batch and head."""

    target: Address
    past: Address
    new: Address
    starts: Address
    journal: Address
    target_plane: int
    past_plane: int
    batch: int
    heads: int
    held: int
    added: int
    length: int
    row_bytes: int


@staged
def _vector_bytes() -> Value:
    return Value(I64(target.current().vector_bytes))


@staged
def _move_vector(to: Value, source: Value, count: Value | None = None) -> None:
    store(to, load(source, "uint8", count, target.current().vector_bytes), count)


@subroutine
def _move_run(to: int, source: int, size: int) -> None:
    done = 0
    while done + _vector_bytes() <= size:
        _move_vector(to + done, source + done)
        done += _vector_bytes()
    if done < size:
        _move_vector(to + done, source + done, size - done)


@Kernel
def copy(unit: int | None) -> Callable[[Copy], None]:
    """`unit` is the run's length if that is a small power of two."""
    move_unit = staged(lambda to, source, _: store(to, load(source, "uint8", lanes=unit)))
    move = move_unit if unit else _move_run

    def run(p: Copy) -> None:
        if p.target == p.source and p.outer.extent * p.middle.extent * p.inner.extent == 1:
            return  # A burst's state is both an input and an output.
        for i in range(p.outer.extent):
            for j in range(p.middle.extent):
                to = p.target + i * p.outer.target + j * p.middle.target
                source = p.source + i * p.outer.source + j * p.middle.source
                for k in range(p.inner.extent):
                    move(to + k * p.inner.target, source + k * p.inner.source, p.run_bytes)

    return run


@Kernel
def interleave(unit: int, planes: int) -> Callable[[Copy], None]:
    """A copy whose inner axis takes one unit from each of a few planes, as a picture's colours are joined."""
    dtype, lanes = f"int{8 * unit}", target.current().lanes
    order = [plane * lanes + lane for lane in range(lanes) for plane in range(planes)]

    @staged
    def step(p: Any, to: Value, source: Value, count: Value | None = None) -> None:
        mixed = joined([load(source + at * p.inner.source, dtype, count) for at in range(planes)]).pick(order)
        for start in range(0, len(order), lanes):
            left = None if count is None else planes * count - start
            store(to + unit * start, mixed.pick(range(start, start + lanes)), left)

    def run(p: Copy) -> None:
        whole = p.middle.extent // lanes * lanes
        for i in range(p.outer.extent):
            to, source = p.target + i * p.outer.target, p.source + i * p.outer.source
            for at in range(0, whole, lanes):
                step(p, to + at * unit * planes, source + at * unit)
            if whole < p.middle.extent:
                step(p, to + whole * unit * planes, source + whole * unit, p.middle.extent - whole)

    return run


@Kernel
def append() -> Callable[[Append], int]:
    """Fails if a start is out of range."""
    width = target.current().vector_bytes
    clear = staged(lambda to, count: store(to, splat(constant(0, I8), width), count))

    def run(p: Append) -> int:
        for plane in range(p.batch * p.heads):
            start, to = int32_at(p.starts, plane // p.heads), p.target + plane * p.target_plane
            stop = start + p.added
            if start < 0 or start > p.held or stop > p.length:
                return 1
            if p.target != p.past:
                _move_run(to, p.past + plane * p.past_plane, start * p.row_bytes)
            elif start < p.held:
                save(p.journal, to + start * p.row_bytes, (min(stop, p.held) - start) * p.row_bytes)
                stop = max(stop, p.held)
            _move_run(to + start * p.row_bytes, p.new + plane * p.added * p.row_bytes, p.added * p.row_bytes)
            for at in range(stop * p.row_bytes, p.length * p.row_bytes, width):
                clear(to + at, p.length * p.row_bytes - at)
        return 0

    return run


def _index_reader(dtype: str) -> staged:
    return staged(lambda indices, at: load_scalar(indices + at * size_of(dtype), dtype).to(I64))


@Kernel
def gather(index_dtype: str) -> Callable[[Gather], int]:
    """Fails on an index that is out of range."""
    index_at = _index_reader(index_dtype)

    def run(p: Gather) -> int:
        to = p.target
        for table in range(p.tables):
            first = table // p.sharing * p.index_count
            for at in range(first, first + p.index_count):
                row = table
                for axis in range(p.depth):
                    index, extent = index_at(p.indices, at * p.depth + axis), int64_at(p.extents, axis)
                    if index < 0 or index >= extent:
                        return 1
                    row = row * extent + index
                _move_run(to, p.source + row * p.row_bytes, p.row_bytes)
                to += p.row_bytes
        return 0

    return run


@Kernel
def update(index_dtype: str) -> Callable[[Update], None]:
    index_at = _index_reader(index_dtype)

    def run(p: Update) -> None:
        corner = p.target
        for axis in range(p.rank):
            room = int64_at(p.axes, 3 * axis) - int64_at(p.axes, 3 * axis + 1)
            corner += min(max(index_at(p.starts, axis), 0), room) * int64_at(p.axes, 3 * axis + 2)
        for at in range(p.runs):
            to, rest = corner, at
            for axis in range(p.outer - 1, -1, -1):
                extent = int64_at(p.axes, 3 * axis + 1)
                to, rest = to + rest % extent * int64_at(p.axes, 3 * axis + 2), rest // extent
            save(p.journal, to, p.run_bytes)
            _move_run(to, p.source + at * p.run_bytes, p.run_bytes)

    return run
