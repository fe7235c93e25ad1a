"""Fuses what follows a layer into its epilogue: a bias, an activation, a residual sum or a gate."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from nnsched.graph.sizes import agree, all_same, is_fixed, same
from nnsched.graph.types import Array
from nnsched.kernels.lowering.coding import UNBOUNDED
from nnsched.kernels.lowering.elementwise import CLAMPS, KINDS, formula_of
from nnsched.kernels.lowering.layer import Layer, is_layer, layer_of
from nnsched.kernels.lowering.sites import Site, all_real
from nnsched.ops.families.padding import paddings
from nnsched.ops.numeric import activation_range
from nnsched.ops.registry import kinds_with
from nnsched.ops.signature import Trait

_FORMULAS = kinds_with(Trait.ACTIVATION) & KINDS | {"QUANTIZE"}

Item = Site | list[Layer]
"""An operation by itself, or layers of which each feeds the next and nothing else."""


def with_epilogues(sites: list[Site], uses: Mapping[int, int], *, rich: bool = False) -> list[Item]:
    """Whatever is fused runs where its last operation stood, when all that it reads is there.

    A `rich` epilogue of real numbers may also have a residual after a formula, and end with a PRELU.
    """
    pending: dict[int, Site | Layer] = {}  # By result, in running order.
    uses = Counter(uses)

    def private(index: int) -> Site | Layer | None:
        return pending.get(index) if uses[index] == 1 else None

    def with_narrow_residual(layer: Layer, residual: int) -> Layer:
        """A residual counts as zero beyond its channels, so a PAD that only adds channels can go."""
        pad = private(residual)
        if not isinstance(pad, Site) or pad.operation.kind != "PAD" or same(pad.call.input().size, 0):
            return layer
        *others, last = (amount for pair in paddings(pad.call) for amount in pair)
        only_channels = is_fixed(last) and all(same(amount, 0) for amount in others)
        if not only_channels or not all_same(pad.call.output.extents, layer.shape.output_shape):
            return layer
        del pending[residual]
        return replace(
            layer,
            residual=pad.source(),
            residual_type=pad.call.input(),
            operations=(*layer.operations, pad.operation),
        )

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
                return replace(
                    layer,
                    target=site.result,
                    formula="SWISH",
                    last_bounds=bounds,
                    operations=(*layer.operations, gate.operation, site.operation),
                )
        return None

    for site in sites:
        item: Site | Layer = site
        if is_layer(site):
            item = layer_of(site)
            if site.operation.kind == "FULLY_CONNECTED":
                item = with_rounding(item)
        elif site.operation.kind == "MUL" and (swish := with_swish(site)):
            item = swish
        elif all_real(site):
            # Of two layers that meet in an ADD, the one that is written later takes it.
            for index in sorted(site.operation.reads, reverse=True):
                if isinstance(layer := private(index), Layer) and (longer := _followed_by(layer, site, rich)):
                    del pending[index]
                    item = longer
                    if longer.residual is not None and layer.residual is None and not longer.is_quantized:
                        item = with_narrow_residual(longer, longer.residual)
                    break
        pending[site.result] = item
    return _strung(pending, uses)


def _followed_by(layer: Layer, site: Site, rich: bool) -> Layer | None:
    kind, result = site.operation.kind, site.call.output
    if not agree(result.size, layer.target_type.size) or result.kind.is_quantized != layer.is_quantized:
        return None
    onward = replace(
        layer, target=site.result, target_type=result, operations=(*layer.operations, site.operation)
    )
    is_open = rich and not layer.is_quantized and layer.slopes is None
    if kind == "PRELU":
        slopes = site.constant(1)
        fits = slopes is not None and (slopes.size == 1 or _is_per_channel(slopes, layer))
        return replace(onward, slopes=slopes) if is_open and fits else None
    adds_to_formula = is_open and kind == "ADD" and layer.residual is None and layer.last_bounds == UNBOUNDED
    if layer.has_second_step and not adds_to_formula:
        return None
    if kind in _FORMULAS:
        alpha = site.call.attrs.get("alpha", 0.0)
        return replace(onward, formula=formula_of(site), alpha=alpha, last_bounds=CLAMPS.get(kind, UNBOUNDED))
    if kind != "ADD" and (kind != "MUL" or layer.is_quantized):
        return None
    other = int(site.source() == layer.target)
    type_, value, bounds = site.call.input(other), site.constant(other), activation_range(site.call)
    if (
        kind == "ADD"
        and value is not None
        and _is_per_channel(value, layer)
        and not (layer.is_quantized or layer.has_second_step)
        and layer.bounds == UNBOUNDED
    ):
        weights = layer.weights
        weights = replace(
            weights, biases=(*weights.biases, value.reshape(-1)), origins=(*weights.origins, value)
        )
        return replace(onward, weights=weights, bounds=bounds)
    if agree(type_.size, result.size):
        return replace(
            onward,
            residual=site.source(other),
            residual_type=type_,
            last_bounds=bounds,
            is_gated=kind == "MUL",
        )
    return None


def _is_per_channel(value: Array, layer: Layer) -> bool:
    return value.shape[-1:] == (value.size,) == (layer.outputs,)


def _strung(pending: Mapping[int, Site | Layer], uses: Mapping[int, int]) -> list[Item]:
    items: dict[int, Item] = {}
    for result, item in pending.items():
        if isinstance(item, Site):
            items[result] = item
            continue
        earlier = items.get(item.source)
        shape = item.shape.batch, item.shape.down.source, item.shape.across.source, item.inputs
        if (
            isinstance(earlier, list)
            and uses[item.source] == 1
            and all(map(agree, earlier[-1].shape.output_shape, shape))
        ):
            del items[item.source]
            earlier.append(item)
            items[result] = earlier
        else:
            items[result] = [item]
    return list(items.values())
