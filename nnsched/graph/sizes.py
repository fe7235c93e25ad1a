"""Integers that only a run will know, such as the length of a sentence.

A `Size` is a polynomial in symbols, and stands wherever an int would. So the code that checks shapes and
lowers operations is the same for fixed shapes and open ones. Each size has a **hint**, its value in one
example. A comparison that cannot be proved either way is answered for the hints, and leaves a **guard**:
a size that must be nonzero in any run that uses the result. Code that should serve all sizes therefore
avoids `if`, `min` and `max` on them, and uses the functions at the end of this module.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

LARGEST = 2**61
"""No symbol is further from zero. A run fails if its arithmetic goes much beyond this."""
_PROOF_DEPTH = 3

Monomial = tuple[int, ...]
"""The numbers of its atoms, in order, each as often as it is a factor."""
Terms = dict[Monomial, int]


class Op(IntEnum):
    SYMBOL = 0
    FLOOR_DIVIDE = 1
    MIN = 2
    MAX = 3
    LESS = 4
    EQUAL = 5
    SCALE = 6
    """The floor of a float32 product. The second operand is the bits of the factor."""


def _scale(value: int, bits: int) -> int:
    return math.floor(np.float32(value) * np.int32(bits).view(np.float32))


FUNCTIONS: Mapping[Op, Callable[[int, int], int]] = {
    Op.FLOOR_DIVIDE: lambda a, b: a // b if b else 0,
    Op.MIN: min,
    Op.MAX: max,
    Op.LESS: lambda a, b: int(a < b),
    Op.EQUAL: lambda a, b: int(a == b),
    Op.SCALE: _scale,
}


@dataclass(frozen=True, slots=True, eq=False)
class Atom:
    """A symbol, or a function of two sizes that is not a polynomial."""

    op: Op
    operands: tuple[int, ...]
    hint: int
    low: int
    high: int
    symbols: frozenset[int]
    is_local: bool
    """Whether it varies within a run's command, as the number of a task does. No guard may depend on that."""


class Algebra:
    """Makes the sizes of one program, so that equal polynomials are one object, and collects their guards."""

    def __init__(self) -> None:
        self.atoms: list[Atom] = []
        self.guards: dict[int, Size] = {}
        """By identity, those that have been left since `take_guards`."""
        self.aliases: dict[int, int] = {}
        """By identity, the simpler value that a guard has shown a size to equal."""
        self._sizes: dict[frozenset[tuple[Monomial, int]], Size] = {}
        self._results: dict[tuple[object, ...], Any] = {}

    def symbol(self, hint: int, low: int = 0, high: int = 2**31 - 1, *, is_local: bool = False) -> int:
        return self._add(Atom(Op.SYMBOL, (), hint, low, high, frozenset([len(self.atoms)]), is_local))

    def take_guards(self) -> "list[Size]":
        guards, self.guards = self.guards, {}
        return list(guards.values())

    def simplest(self, value: int) -> int:
        while (alias := self.aliases.get(id(value))) is not None:
            value = alias
        return value

    def forget(self) -> None:
        """Frees what only served to make more sizes."""
        self._sizes.clear()
        self._results.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """The rest goes by identities, which mean nothing in another process."""
        return Algebra, (), {"atoms": self.atoms}

    def _add(self, atom: Atom) -> int:
        self.atoms.append(atom)
        return self.polynomial({(len(self.atoms) - 1,): 1})

    def polynomial(self, terms: Terms) -> int:
        terms = {monomial: factor for monomial, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        if (size := self._sizes.get(key := frozenset(terms.items()))) is None:
            size = self._sizes[key] = Size(self, terms)
        return size

    def remembered(self, function: Callable[[Any, Any], Any], a: int, b: int) -> Any:
        """A network repeats its layers, and so its arithmetic."""
        key = function, a.key if type(a) is Size else a, b.key if type(b) is Size else b
        if (result := self._results.get(key)) is None:
            result = self._results[key] = function(a, b)
        return result

    def atom(self, op: Op, a: int, b: int, low: int, high: int) -> int:
        if low == high:
            return low
        key = op, a.key if type(a) is Size else a, b.key if type(b) is Size else b
        if (result := self._results.get(key)) is None:
            hint, symbols = FUNCTIONS[op](hint_of(a), hint_of(b)), symbols_of(a) | symbols_of(b)
            result = self._add(Atom(op, (a, b), hint, low, high, symbols, is_local(a) or is_local(b)))
            self._results[key] = result
        return int(result) if type(result) is not Size else result


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    def apply(self: "Size", other: Any) -> Any:
        if type(other) is not int and type(other) is not Size:
            if not isinstance(other, numbers.Integral):
                return NotImplemented
            other = int(other)
        return self.algebra.remembered(function, *((other, self) if reflected else (self, other)))

    return apply


def _concrete(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Any:
    return lambda self, other: function(other, int(self)) if reflected else function(int(self), other)


def _terms(value: int) -> Terms:
    return value.terms if type(value) is Size else {(): value}


def _algebra(a: int, b: int) -> Algebra:
    size = a if type(a) is Size else b
    assert isinstance(size, Size)
    return size.algebra


def _sum(a: int, b: int) -> int:
    terms = dict(_terms(a))
    for monomial, factor in _terms(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return _algebra(a, b).polynomial(terms)


def _difference(a: int, b: int) -> int:
    return a + b * -1


def _product(a: int, b: int) -> int:
    terms: Terms = {}
    for first, x in _terms(a).items():
        for second, y in _terms(b).items():
            monomial = tuple(sorted(first + second))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return _algebra(a, b).polynomial(terms)


def _quotient(a: int, b: int) -> int:
    """Rounds down. What it gives for a divisor that turns out to be zero is not defined."""
    algebra = _algebra(a, b)
    if type(b) is Size:
        if (exact := _exact_quotient(a, b)) is not None:
            return exact
        reach = max(map(abs, bounds_of(a)))
        return algebra.atom(Op.FLOOR_DIVIDE, a, b, 0 if min(bounds_of(a)[0], b.low) >= 0 else -reach, reach)
    if b < 0:
        return -a // -b
    whole = {
        monomial: factor // b for monomial, factor in _terms(a).items() if not monomial or not factor % b
    }
    rest = a - (quotient := algebra.polynomial(whole)) * b
    low, high = bounds_of(rest)
    return quotient + algebra.atom(Op.FLOOR_DIVIDE, rest, b, low // b, high // b)


def _exact_quotient(a: int, b: "Size") -> int | None:
    """Long division of polynomials."""

    def leading(terms: Terms) -> Monomial:
        return max(terms, key=lambda monomial: (len(monomial), monomial[::-1]))

    quotient, divisor = 0, leading(b.terms)
    while type(a) is Size:
        rest = list(top := leading(a.terms))
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if a.terms[top] % b.terms[divisor]:
            return None
        part = b.algebra.polynomial({tuple(rest): a.terms[top] // b.terms[divisor]})
        quotient, a = quotient + part, a - part * b
    return None if a else quotient


def _remainder(a: int, b: int) -> int:
    return a - a // b * b


def _comparison(test: Callable[[int, int], int], plain: Callable[[Any, Any], bool]) -> Any:
    def compare(self: "Size", other: Any) -> Any:
        if isinstance(other, numbers.Integral):
            return _decided(test(self, other if type(other) is Size else int(other)))
        if isinstance(other, numbers.Real):
            return plain(self.hint if math.isinf(other) else int(self), other)
        return NotImplemented

    return compare


def _decided(condition: int) -> bool:
    """The truth of a size that is 0 or 1, for the hints, with a guard that it stays so."""
    if type(condition) is not Size:
        return bool(condition)
    assert not condition.is_local, "a choice cannot depend on the task; use choose() or when()"
    guard = condition if condition.hint else 1 - condition
    assert isinstance(guard, Size)
    condition.algebra.guards[id(guard)] = guard
    return bool(condition.hint)


class Size(int if TYPE_CHECKING else object):  # type: ignore[misc]
    """To a type checker it is an int. Whatever needs a real one gets the hint, with a guard on that value."""

    __slots__ = ("algebra", "high", "hint", "is_local", "key", "low", "terms")

    def __init__(self, algebra: Algebra, terms: Terms) -> None:
        self.algebra, self.terms, self.key = algebra, terms, object()
        self.hint = self.low = self.high = 0
        self.is_local = False
        for monomial, factor in terms.items():
            hint = low = high = factor
            for number in monomial:
                atom = algebra.atoms[number]
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                hint, low, high = hint * atom.hint, min(corners), max(corners)
                self.is_local |= atom.is_local
            self.hint, self.low, self.high = self.hint + hint, self.low + low, self.high + high

    __add__ = __radd__ = _operator(_sum)
    __mul__ = __rmul__ = _operator(_product)
    __sub__, __rsub__ = _operator(_difference), _operator(_difference, reflected=True)
    __floordiv__, __rfloordiv__ = _operator(_quotient), _operator(_quotient, reflected=True)
    __mod__, __rmod__ = _operator(_remainder), _operator(_remainder, reflected=True)
    __truediv__, __rtruediv__ = _concrete(operator.truediv), _concrete(operator.truediv, reflected=True)
    __lt__ = _comparison(lambda a, b: less(a, b), operator.lt)
    __gt__ = _comparison(lambda a, b: less(b, a), operator.gt)
    __le__ = _comparison(lambda a, b: less(a, b + 1), operator.le)
    __ge__ = _comparison(lambda a, b: less(b, a + 1), operator.ge)
    _equals = _comparison(lambda a, b: equal(a, b), operator.eq)

    def __eq__(self, other: Any) -> Any:
        if (result := self._equals(other)) is True and self is not other and isinstance(other, int | Size):
            worse, better = sorted(map(self.algebra.simplest, (self, other)), key=_complexity, reverse=True)
            if type(worse) is Size and worse is not better:
                self.algebra.aliases[id(worse)] = better
        return result

    def __hash__(self) -> int:
        return hash(self.hint)

    def __bool__(self) -> bool:
        return not _decided(equal(self, 0))

    def __neg__(self) -> int:
        return _product(self, -1)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __rdivmod__(self, other: int) -> tuple[int, int]:
        return other // self, other % self

    def __abs__(self) -> int:
        return larger(self, -self)

    def __index__(self) -> int:
        return self.hint if self == self.hint else 0

    def __float__(self) -> float:
        return float(int(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __repr__(self) -> str:
        """Messages are about the example."""
        return repr(self.hint)

    def __format__(self, spec: str) -> str:
        return format(self.hint, spec)


numbers.Integral.register(Size)


def _complexity(value: int) -> tuple[int, int]:
    """Earlier atoms are nearer to the inputs, and known sooner."""
    atoms = [atom for monomial in _terms(value) for atom in monomial]
    return max(atoms, default=-1), len(atoms)


def _is_at_least(value: int, least: int, depth: int = _PROOF_DEPTH) -> bool:
    """Tries the bounds, and then replaces one minimum, maximum or quotient by what limits it."""
    if type(value) is not Size:
        return value >= least
    if abs(constant := value.terms.get((), 0)) > 3 * LARGEST:  # The other terms cannot make up for that.
        return constant > 0
    if value.low >= least or value.hint < least or not depth:
        return value.low >= least
    for monomial, factor in sorted(value.terms.items(), reverse=True):
        atom = value.algebra.atoms[monomial[0]] if len(monomial) == 1 else None
        if atom is None or atom.op not in (Op.MIN, Op.MAX, Op.FLOOR_DIVIDE):
            continue
        rest, (a, b) = value - value.algebra.polynomial({monomial: factor}), atom.operands
        if atom.op is not Op.FLOOR_DIVIDE:
            either = (atom.op is Op.MAX) == (factor > 0)
            return (any if either else all)(_is_at_least(rest + factor * x, least, depth - 1) for x in (a, b))
        if type(b) is not Size:
            return _is_at_least(
                rest * b + factor * (a - (b - 1) * (factor > 0)), (least - 1) * b + 1, depth - 1
            )
    return False


def _less(a: int, b: int) -> int:
    gap = b - a
    if _is_at_least(gap, 1) or _is_at_least(-gap, 0):
        return int(hint_of(gap) > 0)
    return _algebra(a, b).atom(Op.LESS, 0, gap, 0, 1)


def _equal(a: int, b: int) -> int:
    gap = a - b
    if type(gap) is not Size or _is_at_least(gap, 1) or _is_at_least(-gap, 1):
        return int(not hint_of(gap))
    return gap.algebra.atom(Op.EQUAL, gap if gap.terms[max(gap.terms)] > 0 else -gap, 0, 0, 1)


def _smaller(a: int, b: int) -> int:
    if (first := _is_at_least(b - a, 0)) or _is_at_least(a - b, 0):
        return a if first else b
    return _algebra(a, b).atom(Op.MIN, a, b, *map(min, bounds_of(a), bounds_of(b)))


def _larger(a: int, b: int) -> int:
    if (first := _is_at_least(a - b, 0)) or _is_at_least(b - a, 0):
        return a if first else b
    return _algebra(a, b).atom(Op.MAX, a, b, *map(max, bounds_of(a), bounds_of(b)))


def _without_guard(op: Op, function: Callable[[int, int], int]) -> Callable[[int, int], int]:
    plain = FUNCTIONS[op]

    def apply(a: int, b: int) -> int:
        if type(a) is not Size and type(b) is not Size:
            return plain(a, b)
        result: int = _algebra(a, b).remembered(function, a, b)
        return result

    return apply


less: Callable[[int, int], int] = _without_guard(Op.LESS, _less)
"""This and `equal` give 1 or 0, or a size that will be one of those."""
equal: Callable[[int, int], int] = _without_guard(Op.EQUAL, _equal)
smaller: Callable[[int, int], int] = _without_guard(Op.MIN, _smaller)
larger: Callable[[int, int], int] = _without_guard(Op.MAX, _larger)


def choose(condition: int, if_one: int, if_zero: int) -> int:
    return if_zero + condition * (if_one - if_zero)


def clamped(value: int, low: int, high: int) -> int:
    return smaller(larger(value, low), high)


def divide_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def scaled(value: int, factor: float) -> int:
    """The floor of the product in float32, for a value that is not negative and a positive factor."""
    bits = int(np.float32(factor).view(np.int32))
    if type(value) is not Size:
        return _scale(value, bits)
    if float(factor).is_integer() and value * int(factor) <= 2**24:
        return _product(value, int(factor))
    return value.algebra.atom(Op.SCALE, value, bits, 0, _scale(min(value.high, LARGEST), bits))


def surely(condition: int) -> bool:
    """Whether it holds in every run. For a choice that only saves time, this is better than a guard."""
    return type(condition) is not Size and bool(condition)


def same(a: int, b: int) -> bool:
    """Whether they are equal in every run."""
    return a is b or (type(a) is not Size and type(b) is not Size and a == b)


def agree(a: int, b: int) -> bool:
    """Whether they are equal, with a guard only if so. It suits a choice that is safe when they differ."""
    return same(a, b) or (hint_of(a) == hint_of(b) and a == b)


def all_same(first: Iterable[int], second: Iterable[int]) -> bool:
    first, second = tuple(first), tuple(second)
    return len(first) == len(second) and all(map(same, first, second))


def is_fixed(*values: object) -> bool:
    return Size not in map(type, values)


def identity_of(value: int) -> object:
    """For the keys of a dict, where comparing sizes would leave guards."""
    return value.key if type(value) is Size else value


def is_local(value: int) -> bool:
    return type(value) is Size and value.is_local


def hint_of(value: int) -> int:
    return value.hint if type(value) is Size else value


def bounds_of(value: int) -> tuple[int, int]:
    return (value.low, value.high) if type(value) is Size else (value, value)


def symbols_of(value: int) -> frozenset[int]:
    """The numbers of the symbols that it depends on."""
    if type(value) is not Size:
        return frozenset()
    return frozenset().union(*(value.algebra.atoms[atom].symbols for each in value.terms for atom in each))


def number_of(symbol: int) -> int:
    ((number,),) = _terms(symbol)
    return number


def evaluate(value: int, known: dict[int, int]) -> int:
    """`known` has the value of each symbol by its number. Other atoms are added to it as they are needed."""
    if type(value) is not Size:
        return value
    total = 0
    for monomial, term in value.terms.items():
        for number in monomial:
            if (factor := known.get(number)) is None:
                a, b = (atom := value.algebra.atoms[number]).operands
                factor = known[number] = FUNCTIONS[atom.op](evaluate(a, known), evaluate(b, known))
            term *= factor
        total += term
    return total
