"""Has one device prepare one step, on the terms of its feature level and capabilities."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nnsched.core.errors import Error
from nnsched.core.levels import Feature
from nnsched.core.policy import ExecutionPreference
from nnsched.devices.cache import CacheEntry, fingerprint
from nnsched.devices.capabilities import Capability, PrepareOptions
from nnsched.devices.interface import Device, PreparedStep
from nnsched.devices.serial import SerialStep
from nnsched.devices.unsigned import with_conversions
from nnsched.devices.weights import WeightedStep, without_weights
from nnsched.graph.graph import Graph
from nnsched.memory.packing import strategy_for
from nnsched.memory.preference import device_preference
from nnsched.model.delegate import offer


def prepare(
    device: Device,
    graph: Graph,
    preference: ExecutionPreference,
    cache: Path | None = None,
    checkpoint: Callable[[], None] | None = None,
) -> PreparedStep:
    if not Feature.DYNAMIC_OUTPUTS.exists_at(device.feature_level):
        for index in graph.outputs:
            if not graph.tensors[index].type.is_static:
                raise Error(f"the size of {graph.describe(index)} is unknown, which needs feature level 29")
    offered = offer(graph, device.feature_level).graph
    lifts = Capability.CONSTANT_TENSORS_AS_INPUTS in device.capabilities
    shown, weights = without_weights(offered) if lifts else (offered, [])
    prepared = device.prepare(
        shown, replace(_options(device, shown, preference, cache), checkpoint=checkpoint)
    )
    if not isinstance(prepared, PreparedStep):
        raise Error(f"prepare() must give a PreparedStep, not {prepared!r}")
    if weights:
        alignment = device_preference(device.feature_level, prepared.preference).alignment
        prepared = WeightedStep(prepared, weights, alignment)
    if Capability.ASYNC_EXECUTION not in device.capabilities:
        prepared = SerialStep(prepared)
    return with_conversions(prepared, graph, offered)


def _options(
    device: Device, graph: Graph, preference: ExecutionPreference, cache: Path | None
) -> PrepareOptions:
    def key() -> object:
        identity = device.name, device.version, device.feature_level, device.capabilities
        return "step", identity, preference, fingerprint(graph)

    options = PrepareOptions()
    if Feature.EXECUTION_PREFERENCE.exists_at(device.feature_level):
        options = replace(options, preference=preference)
    if Feature.COMPILATION_CACHE.exists_at(device.feature_level) and cache is not None:
        options = replace(options, cache=CacheEntry(cache, key))
    if Capability.EXTERNALLY_MANAGED_MEMORY in device.capabilities:
        options = replace(options, packing=strategy_for(Capability.MULTI_AXIS_PACKING in device.capabilities))
    return options
