"""Folds padding, biases, activations and residuals into layers, and strings the layers together."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nnsched.graph.graph import Graph
from nnsched.kernels.cpu.layers.layer import CONVOLUTIONS, Layer, is_layer, layer_of
from nnsched.kernels.cpu.places import Site, all_real
from nnsched.kernels.cpu.rules.elementwise import CLAMPS, formula_of
from nnsched.kernels.cpu.strided import UNBOUNDED
from nnsched.ops.families.padding import paddings
from nnsched.ops.numeric import activation_range

_FORMULAS = ("HARD_SWISH", "LOGISTIC", "TANH", "GELU", "LEAKY_RELU", "ELU", "QUANTIZE", *CLAMPS)

Item = Site | list[Layer]
"""An operation by itself, or layers of which each feeds the next and nothing else."""


def fused(graph: Graph, sites: list[Site], uses: Mapping[int, int]) -> list[Item]:
    """Whatever is fused runs where its last operation stood, when all that it reads is there."""
    pending: dict[int, Site | Layer] = {}  # By result, in running order.
    uses = Counter(uses)

    def private(index: int) -> Site | Layer | None:
        return pending.get(index) if uses[index] == 1 else None

    def take_padding(index: int, axes: tuple[int, ...]) -> Site | None:
        """Absorbs the PAD that makes this tensor, if it pads only along these axes."""
        pad = private(index)
        if not isinstance(pad, Site) or pad.operation.kind != "PAD" or not pad.call.input().size:
            return None
        margins = [amount for pair in paddings(pad.call) for amount in pair]
        if len(margins) != 8 or any(amount for at, amount in enumerate(margins) if at not in axes):
            return None
        del pending[index]
        return pad

    def with_rounding(layer: Layer) -> Layer:
        """Each layer that shares a rounding does it for itself, band by band."""
        site = pending.get(layer.source)
        if not isinstance(site, Site) or site.operation.kind != "ROUND_TO_8_BITS":
            return layer
        by_row = site.call["by_row"]
        if not layer.weights.type.kind.is_quantized or (by_row and site.call.shape()[-1] != layer.inputs):
            return layer
        uses[site.source()] += 1
        uses[site.result] -= 1
        if not uses[site.result]:
            del pending[site.result]
            uses[site.source()] -= by_row  # Finding the whole tensor's extremes is a use too.
        return replace(layer, source=site.source(), rounding="rows" if by_row else "whole")

    def with_swish(site: Site) -> Layer | None:
        """A MUL of a layer's output and the LOGISTIC of that."""
        for index, gated in (site.operation.reads, site.operation.reads[::-1]):
            layer, gate = pending.get(index), private(gated)
            if not (isinstance(layer, Layer) and isinstance(gate, Site)) or layer.has_second_step:
                continue
            swishes = gate.operation.kind == "LOGISTIC" and gate.source() == index and uses[index] == 2
            if swishes and not layer.is_quantized and site.call.output == layer.target_type:
                del pending[index], pending[gated]
                bounds = activation_range(site.call)
                return replace(layer, target=site.result, formula="SWISH", last_bounds=bounds)
        return None

    for site in sites:
        item: Site | Layer = site
        if is_layer(site):
            item = layer_of(site)
            if site.operation.kind in CONVOLUTIONS and (pad := take_padding(item.source, (2, 3, 4, 5))):
                item = _with_padding(item, pad)
            elif site.operation.kind == "FULLY_CONNECTED":
                item = with_rounding(item)
        elif site.operation.kind == "MUL" and (swish := with_swish(site)):
            item = swish
        elif all_real(site):
            # Of two layers that meet in an ADD, the one that is written later takes it.
            for index in sorted(site.operation.reads, reverse=True):
                if isinstance(layer := private(index), Layer) and (longer := _followed_by(layer, site)):
                    del pending[index]
                    item = longer
                    if longer.residual is not None and layer.residual is None and not longer.is_quantized:
                        same_pixels = graph.tensors[longer.residual].type.shape == longer.shape.output_shape
                        if same_pixels and (pad := take_padding(longer.residual, (7,))):
                            item = replace(longer, residual=pad.source(), residual_type=pad.call.input())
                    break
        pending[site.result] = item
    return _strung(pending, uses)


def _with_padding(layer: Layer, pad: Site) -> Layer:
    (_, height, width, _), (_, (top, _), (left, _), _) = pad.call.shape(), paddings(pad.call)
    down, across = layer.shape.down, layer.shape.across
    shape = replace(
        layer.shape,
        down=replace(down, source=height, before=down.before + top),
        across=replace(across, source=width, before=across.before + left),
    )
    return replace(layer, shape=shape, source=pad.source(), source_type=pad.call.input())


def _followed_by(layer: Layer, site: Site) -> Layer | None:
    kind, result = site.operation.kind, site.call.output
    if result.size != layer.target_type.size or result.kind.is_quantized != layer.is_quantized:
        return None
    onward = replace(layer, target=site.result, target_type=result)
    if kind in CLAMPS and result.quantization == layer.target_type.quantization:
        if layer.has_second_step:
            return replace(onward, last_bounds=_narrowed(layer.last_bounds, CLAMPS[kind]))
        return replace(onward, bounds=_narrowed(layer.bounds, CLAMPS[kind]))
    if layer.has_second_step:
        return None
    if kind in _FORMULAS:
        alpha = site.call.attrs.get("alpha", 0.0)
        return replace(onward, formula=formula_of(site), alpha=alpha, last_bounds=CLAMPS.get(kind, UNBOUNDED))
    if kind != "ADD":
        return None
    other = int(site.source() == layer.target)
    type_, value, bounds = site.call.input(other), site.constant(other), activation_range(site.call)
    per_channel = value is not None and value.shape[-1:] == (value.size,) == (layer.outputs,)
    if value is not None and per_channel and not layer.is_quantized and layer.bounds == UNBOUNDED:
        weights = layer.weights
        weights = replace(
            weights, biases=(*weights.biases, value.reshape(-1)), origins=(*weights.origins, value)
        )
        return replace(onward, weights=weights, bounds=bounds)
    if type_.size == result.size:
        return replace(onward, residual=site.source(other), residual_type=type_, last_bounds=bounds)
    return None


def _narrowed(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    """Every activation lets zero through, so two in a row are their overlap."""
    return max(first[0], second[0]), min(first[1], second[1])


def _strung(pending: Mapping[int, Site | Layer], uses: Mapping[int, int]) -> list[Item]:
    items: dict[int, Item] = {}
    for result, item in pending.items():
        if isinstance(item, Site):
            items[result] = item
            continue
        earlier = items.get(item.source)
        shape = item.shape.batch, item.shape.down.source, item.shape.across.source, item.inputs
        if isinstance(earlier, list) and uses[item.source] == 1 and earlier[-1].shape.output_shape == shape:
            del items[item.source]
            earlier.append(item)
            items[result] = earlier
        else:
            items[result] = [item]
    return list(items.values())
