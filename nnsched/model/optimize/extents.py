"""Extents that only a run knows, with enough algebra to prove two of them equal."""

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import zip_longest

from nnsched.core.errors import require
from nnsched.graph.types import Shape

_MAX_TERMS = 16


@dataclass(frozen=True, slots=True)
class Unknown:
    """A whole factor times powers of symbols. It is never negative."""

    factor: int
    powers: frozenset[tuple[Hashable, int]]


Dim = int | Unknown
Dims = tuple[Dim, ...]


def unknown(*recipe: Hashable) -> Unknown:
    """Equal to any other with the same recipe. Without a recipe, it equals only itself."""
    symbol = frozenset([recipe]) if recipe else object()  # A frozenset remembers its hash.
    return Unknown(1, frozenset([(symbol, 1)]))


def dims_of(shape: Shape) -> Dims | None:
    return None if shape is None else tuple(unknown() if extent is None else extent for extent in shape)


def shape_of(dims: Dims | None) -> Shape:
    return None if dims is None else tuple(dim if isinstance(dim, int) else None for dim in dims)


def product(dims: Iterable[Dim]) -> Dim:
    factor, powers = 1, Counter[Hashable]()
    for dim in dims:
        factor *= dim if isinstance(dim, int) else dim.factor
        powers.update(_powers(dim))
    return _monomial(factor, powers)


def factors(dim: Unknown) -> Dims:
    """Its whole factor, and each symbol as often as it occurs."""
    return dim.factor, *(Unknown(1, frozenset([(symbol, 1)])) for symbol in _powers(dim).elements())


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """None unless it leaves no remainder, whatever the symbols stand for."""
    above, below = (dim if isinstance(dim, int) else dim.factor for dim in (dividend, divisor))
    if below <= 0 or above % below or _powers(divisor) - _powers(dividend):
        return None
    return _monomial(above // below, _powers(dividend) - _powers(divisor))


def total(dims: Iterable[Dim]) -> Dim:
    """The sum, which must not be negative."""
    terms = list(dims)
    known = sum(dim for dim in terms if isinstance(dim, int))
    others = [dim for dim in terms if isinstance(dim, Unknown)]
    if not others:
        return known
    return others[0] if len(others) == 1 and not known else unknown("sum", known, *others)


def broadcast(*shapes: Dims) -> Dims:
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reversed([_stretched(set(column) - {1}) for column in columns]))


def _stretched(dims: set[Dim]) -> Dim:
    known = sorted(dim for dim in dims if isinstance(dim, int))
    require(len(known) <= 1, f"the extents {known} do not broadcast")
    if known or len(dims) <= 1:
        return known[0] if known else next(iter(dims), 1)
    met = {member for dim in dims for member in stretched_from(dim)}
    idle = {dim for dim in met if isinstance(cap := _symbol(dim), _Capped) and cap.dim in met}
    members = _Stretch(met - idle)
    if len(members) == 1:
        return next(iter(members))
    return Unknown(1, frozenset([(members, 1)])) if len(members) <= _MAX_TERMS else unknown()


class _Stretch(frozenset[Dim]):
    """The symbol for what its members broadcast to. Meeting one of them again changes nothing."""


def stretched_from(dim: Dim) -> Iterable[Dim]:
    """The extents that were broadcast together to make this one, or else just itself."""
    return symbol if isinstance(symbol := _symbol(dim), _Stretch) else [dim]


@dataclass(frozen=True, slots=True)
class _Capped:
    """The symbol for the lesser of the two. Broadcast against `dim`, it gives `dim` or an error."""

    dim: Unknown
    limit: int


def at_most(dim: Unknown, limit: int) -> Dim:
    """As where a table of positions is cut to the length of a sequence."""
    return Unknown(1, frozenset([(_Capped(dim, limit), 1)])) if limit else 0


def _symbol(dim: Dim) -> Hashable:
    """None unless it is one symbol and no more."""
    match list(_powers(dim).items()):
        case [(symbol, 1)] if isinstance(dim, Unknown) and dim.factor == 1:
            return symbol
    return None


def _powers(dim: Dim) -> Counter[Hashable]:
    return Counter() if isinstance(dim, int) else Counter(dict(dim.powers))


def _monomial(factor: int, powers: Counter[Hashable]) -> Dim:
    if not factor or not powers:
        return factor
    modest = factor < 2**63 and powers.total() <= _MAX_TERMS
    return Unknown(factor, frozenset(powers.items())) if modest else unknown()
