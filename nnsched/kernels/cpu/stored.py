"""Keeps a program in the compilation cache, with its packed weights, and moves it to new addresses."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnsched.core.archive import Archive
from nnsched.graph.graph import Graph, all_graphs
from nnsched.graph.types import Array
from nnsched.kernels.cpu.context import Context
from nnsched.kernels.cpu.program import Lowered
from nnsched.kernels.cpu.template import Template
from nnsched.kernels.simd import target
from nnsched.memory import pages


class StoredProgram:
    """`key` must stand for the graph's operations, types and constants."""

    def __init__(self, folder: Path, key: object, graph: Graph, context: Context) -> None:
        graphs = list(all_graphs(graph))
        machine = target.current(), target.private_cache_bytes(), context.threads, context.packing.__name__
        constants = [tensor.value for each in graphs for tensor in each.tensors if tensor.value is not None]
        self._archive = Archive(
            folder, ("program", key, machine, [*map(_details, graphs)]), constants, [context.frames]
        )

    def load(self) -> Lowered | None:
        stored = self._archive.load()
        return stored[1] if stored else None

    def store(self, lowered: Lowered) -> None:
        """The kernels come first, so that those which must be compiled again are all asked for at once."""
        templates = (template for variant in lowered.variants for template in variant.schedule.templates)
        kernels = [each for template in templates for each in template.code.links.functions]
        self._archive.store((kernels, lowered), {Template: _reduced})


def _details(graph: Graph) -> object:
    """What else a program depends on. Its messages have names in them."""
    names, origins = [each.name for each in graph.tensors], [each.origin for each in graph.operations]
    return graph.name, names, origins, graph.likely_shapes, graph.is_optimized


class _Addresses(NamedTuple):
    """As they were in the process that linked a template."""

    calls: int
    scripts: int
    functions: Array


def _reduced(template: Template) -> tuple[Callable[..., Template], tuple[Any, ...]]:
    code = template.code
    functions = np.array([each.address() for each in code.links.functions], np.int64)
    calls, scripts = code.arrays
    addresses = _Addresses(pages.address_of(calls), pages.address_of(scripts), functions)
    return _relocated, (vars(template) | {"_last": []}, addresses, _function_words(calls))


def _function_words(calls: Array) -> Array:
    """Each call starts with its function's address and its own size."""
    words, starts = calls.view(np.int64).tolist(), [0]
    while starts[-1] < len(words):
        starts.append(starts[-1] + words[starts[-1] + 1] // 8)
    return np.array(starts[:-1], np.intp)


def _relocated(fields: dict[str, Any], old: _Addresses, call_words: Array) -> Template:
    code, registers = fields["code"], fields["registers"].copy()
    links, (calls, scripts) = code.links, (each.copy() for each in code.arrays)
    functions, order = np.array([each.address() for each in links.functions]), np.argsort(old.functions)
    for array, places in ((calls, call_words), (scripts, links.script_words)):
        words = array.view(np.int64)
        words[places] = functions[order[np.searchsorted(old.functions, words[places], sorter=order)]]
    registers[links.scripts] = pages.address_of(scripts)
    for constant, number in code.constants.items():
        registers[number] = pages.address_of(constant.data)

    def moved(address: int) -> int:
        if 0 <= address - old.calls < calls.nbytes:
            return address - old.calls + pages.address_of(calls)
        return address - old.scripts + pages.address_of(scripts)

    code = replace(
        code,
        tasks=code.tasks - old.calls + pages.address_of(calls),
        failures={moved(address): failure for address, failure in code.failures.items()},
        arrays=(calls, scripts),
    )
    return Template(**fields | {"code": code, "registers": registers})
