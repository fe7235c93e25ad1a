"""Finds the signatures that the modules in `families` define."""

import importlib
import pkgutil
from collections.abc import Mapping
from functools import cache

from nnsched.core.errors import BadDataError
from nnsched.ops import families
from nnsched.ops.signature import Signature, Trait


@cache
def signatures() -> Mapping[str, Signature]:
    names = (module.name for module in pkgutil.iter_modules(families.__path__, f"{families.__name__}."))
    return {each.name: each for name in names for each in importlib.import_module(name).SIGNATURES}


def signature_of(kind: str) -> Signature:
    try:
        return signatures()[kind]
    except KeyError:
        raise BadDataError(f"there is no operation called {kind!r}") from None


@cache
def kinds_with(traits: Trait) -> frozenset[str]:
    """The operations that have any of these traits."""
    return frozenset(name for name, signature in signatures().items() if signature.traits & traits)
