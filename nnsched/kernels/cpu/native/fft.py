"""The fast Fourier transform of any length, in Stockham's order, which needs no reversal of bits.

A length with a prime factor above 7 becomes a convolution of a longer one, by Bluestein's method. Several
signals are interleaved, so that even the first pass fills its vectors. Real and imaginary parts lie apart.
"""

import cmath
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nnsched.kernels.simd import target
from nnsched.kernels.simd.access import ELEMENTS, float32_at, load, load_scalar, set_float32, size_of, store
from nnsched.kernels.simd.kernel import Kernel
from nnsched.kernels.simd.records import Address
from nnsched.kernels.simd.staging import staged, subroutine
from nnsched.kernels.simd.value import F32, I64, Value, multiply_add

GROWTH = 3
"""The convolution is never longer than the signal by more than this factor."""
TABLE_BYTES = 8 * (2 * GROWTH + 1)
"""For each point of the signal: the roots of unity, the filter's spectrum and the chirp, as complex64."""

_RADICES = 4, 2, 3, 5, 7
_lanes = staged(lambda: Value(I64(target.current().lanes)))

Complex = tuple[Value, Value]


class Plan(NamedTuple):
    """`work` has four planes of `plane` bytes. Each holds at least GROWTH signals, and a spare vector."""

    tables: Address
    length: int
    work: Address
    plane: int


class Transform(NamedTuple):
    """Takes the signals from `start` to `stop`. Of each it reads `given` points, and writes `wanted`.

    The source has `held` points along the axis, and both tensors have `inner` signals after it.
    """

    plan: Plan
    target: Address
    source: Address
    start: int
    stop: int
    inner: int
    held: int
    given: int
    wanted: int


@subroutine
def _padded_length(length: int) -> int:
    rest = length
    for radix in _RADICES:
        while rest % radix == 0:
            rest //= radix
    if rest == 1:
        return length
    quarter = 1
    while 8 * quarter < 2 * length:
        quarter *= 2
    return quarter * ((2 * length + quarter - 1) // quarter)


def _product(first: Complex, second: Complex) -> Complex:
    (a, b), (c, d) = first, second
    return multiply_add(a, c, -(b * d)), multiply_add(a, d, b * c)


def _entry(table: Value, at: Value) -> Complex:
    return float32_at(table, 2 * at), float32_at(table, 2 * at + 1)


def _combination(values: Sequence[Value], weights: Sequence[float]) -> Value:
    terms = [value * weight for value, weight in zip(values, weights, strict=True) if abs(weight) > 1e-9]
    return sum(terms[1:], terms[0])


def _small_transform(points: Sequence[Complex]) -> list[Complex]:
    """Points that are opposite each other share their cosines, and their sines but for the sign."""
    radix = len(points)
    pairs, evens = range(1, (radix + 1) // 2), range(radix // 2 + 1)
    sums = [[points[j][c] + points[-j][c] if j in pairs else points[j][c] for j in evens] for c in (0, 1)]
    differences = [[points[j][c] - points[-j][c] for j in pairs] for c in (0, 1)]
    results = list(points)
    for k in evens:
        roots = [cmath.exp(2j * math.pi * j * k / radix) for j in evens]
        results[k] = real, imaginary = _both(sums, [root.real for root in roots])
        if k in pairs:
            a, b = _both(differences, [roots[j].imag for j in pairs])
            results[k], results[-k] = (real + b, imaginary - a), (real - b, imaginary + a)
    return results


def _both(parts: Sequence[Sequence[Value]], weights: Sequence[float]) -> Complex:
    return _combination(parts[0], weights), _combination(parts[1], weights)


def _butterflies(radix: int) -> staged:
    @staged
    def butterfly(to: Value, source: Value, plane: Value, steps: Any, roots: Value, turn: Value) -> None:
        addresses = (source + k * steps[1] for k in range(radix))
        for k, point in enumerate(_small_transform([(load(at), load(at + plane)) for at in addresses])):
            real, imaginary = _product(point, _entry(roots, k * turn)) if k else point
            store(to + k * steps[0], real)
            store(to + k * steps[0] + plane, imaginary)

    return butterfly


_radix_4, _radix_2, _radix_3, _radix_5, _radix_7 = map(_butterflies, _RADICES)


@subroutine
def _passes(plan: Plan, source: int, length: int, signals: int) -> int:
    """Goes to and fro between the halves of the work space, and gives the one that has the spectra."""
    rest, done = length, 1
    while rest > 1:
        radix, to = 1, 2 * (plan.work + plan.plane) - source
        for each in _RADICES:
            radix = each if radix == 1 and rest % each == 0 else radix
        rest //= radix
        width = done * signals
        steps = 4 * width, 4 * width * rest
        for group in range(rest):
            for start in range(0, width, _lanes()):
                # A last vector steps back. One that is wider than the row spills where later ones will write.
                x = max(min(start, width - _lanes()), 0)
                new, old = to + 4 * (group * radix * width + x), source + 4 * (group * width + x)
                if radix == 4:
                    _radix_4(new, old, plan.plane, steps, plan.tables, group * done)
                elif radix == 2:
                    _radix_2(new, old, plan.plane, steps, plan.tables, group * done)
                elif radix == 3:
                    _radix_3(new, old, plan.plane, steps, plan.tables, group * done)
                elif radix == 5:
                    _radix_5(new, old, plan.plane, steps, plan.tables, group * done)
                else:
                    _radix_7(new, old, plan.plane, steps, plan.tables, group * done)
        source, done = to, done * radix
    return source


@staged
def _set_point(plan: Any, half: Value, at: Value, real: Value, imaginary: Value) -> None:
    set_float32(half, at, real)
    set_float32(half + plan.plane, at, imaginary)


@staged
def _point(plan: Any, half: Value, at: Value) -> Complex:
    return float32_at(half, at), float32_at(half + plan.plane, at)


@staged
def _set_entry(table: Value, at: Value, real: Value, imaginary: Value) -> None:
    set_float32(table, 2 * at, real)
    set_float32(table, 2 * at + 1, imaginary)


@Kernel
def plan_transform() -> Callable[[Plan], None]:
    """Fills in the tables."""

    def run(p: Plan) -> None:
        padded = _padded_length(p.length)
        x, y, dx, dy = 1.0, 0.0, math.cos(2 * math.pi / padded), -math.sin(2 * math.pi / padded)
        for at in range(padded):  # In float64, the error that builds up stays far below float32's.
            _set_entry(p.tables, at, x, y)
            x, y = x * dx - y * dy, x * dy + y * dx
        if padded == p.length:
            return
        for at in range(p.length, padded):
            _set_point(p, p.work, at, 0.0, 0.0)
        for at in range(p.length):
            angle = math.pi * (at * at % (2 * p.length)) / p.length
            x, y = math.cos(angle), math.sin(angle)
            _set_entry(p.tables, 2 * padded + at, x, -y)
            _set_point(p, p.work, at, x / padded, y / padded)
            _set_point(p, p.work, -at % padded, x / padded, y / padded)
        half = _passes(p, p.work, padded, 1)
        for at in range(padded):
            real, imaginary = _point(p, half, at)
            _set_entry(p.tables, padded + at, real, imaginary)

    return run


@staged
def _chirped(chirp: Value, at: Value, real: Value, imaginary: Value) -> Complex:
    return _product((real.to(F32), imaginary.to(F32)), _entry(chirp, at))


@staged
def _filter_point(plan: Any, to: Value, row: Value, spectrum: Value, at: Value) -> None:
    """Leaves the conjugate, so that a forward transform leads back."""
    real, imaginary = _product((load(row), load(row + plan.plane)), _entry(spectrum, at))
    store(to, real)
    store(to + plan.plane, -imaginary)


@Kernel
def transform(dtype: str, from_real: bool, to_real: bool, inverse: bool) -> Callable[[Transform], None]:
    """With `to_real`, the source is one side of a spectrum. The inverse works on conjugates."""
    lanes, size, sign = target.current().lanes, size_of(dtype), -1 if inverse else 1
    source_bytes, target_bytes = (size if is_real else 2 * size for is_real in (from_real, to_real))
    read = staged(lambda address: load_scalar(address, dtype).to(F32))
    write = staged(lambda address, value: store(address, value.to(F32).to(ELEMENTS[dtype])))
    single = staged(lambda value: value.to(F32))

    def run(p: Transform) -> None:
        plan, length, zero = p.plan, p.plan.length, single(0)
        padded, scale = _padded_length(length), single(1 / length if inverse else 1)
        spectrum, chirp, is_chirped = plan.tables + 8 * padded, plan.tables + 16 * padded, padded != length
        most = min(lanes, (plan.plane // 4 - lanes) // padded)
        for first in range(p.start, p.stop, most):
            signals, half = min(most, p.stop - first), plan.work
            for signal in range(signals):
                outer, inner = divmod(first + signal, p.inner)
                source = p.source + (outer * p.held * p.inner + inner) * source_bytes
                for at in range(p.given):
                    real, imaginary = read(source), zero if from_real else single(sign) * read(source + size)
                    if to_real:  # Each point also stands for its mirror image, unless that is itself.
                        is_own = at == 0 or 2 * at == length
                        real, imaginary = (real, zero) if is_own else (real + real, imaginary + imaginary)
                    if is_chirped:
                        real, imaginary = _chirped(chirp, at, real, imaginary)
                    _set_point(plan, half, at * signals + signal, real, imaginary)
                    source += p.inner * source_bytes
            for at in range(p.given * signals, padded * signals):
                _set_point(plan, half, at, zero, zero)
            for is_back in range(1 + is_chirped):
                if is_back:
                    other = 2 * (plan.work + plan.plane) - half
                    for at in range(padded):
                        _filter_point(plan, other + 4 * at * signals, half + 4 * at * signals, spectrum, at)
                    half = other
                half = _passes(plan, half, padded, signals)
            for signal in range(signals):
                outer, inner = divmod(first + signal, p.inner)
                to = p.target + (outer * p.wanted * p.inner + inner) * target_bytes
                for at in range(p.wanted):
                    real, imaginary = _point(plan, half, at * signals + signal)
                    if is_chirped:
                        real, imaginary = _chirped(chirp, at, real, -imaginary)
                    write(to, real * scale)
                    if not to_real:  # Rounding must not leave a real point with a phase of either sign.
                        is_real = from_real and (at == 0 or 2 * at == length)
                        write(to + size, zero if is_real else single(sign) * imaginary * scale)
                    to += p.inner * target_bytes

    return run
