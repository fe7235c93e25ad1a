"""TensorFlow writes a dilated convolution as a plain one between SPACE_TO_BATCH_ND and its inverse."""

from dataclasses import replace

from nnsched.graph.graph import Graph, Operation
from nnsched.kernels.lowering.decompositions.movement import margins_of
from nnsched.kernels.lowering.layer import CONVOLUTIONS, is_layer
from nnsched.kernels.lowering.sites import Site, is_workable, site_of
from nnsched.ops.families.convolution import geometry


def with_dilations(graph: Graph) -> list[Operation]:
    """The graph's operations, with a dilated convolution in place of the last of each such three."""
    writers = {each.outputs[0]: each for each in graph.operations}
    uses = graph.uses()

    def folded(last: Operation) -> Operation | None:
        middle = writers.get(last.reads[0])
        if not middle or middle.kind not in CONVOLUTIONS or uses[last.reads[0]] != 1:
            return None
        first = writers.get(middle.reads[0])
        if not first or first.kind != "SPACE_TO_BATCH_ND":
            return None
        return _dilated(*(site_of(graph, each) for each in (first, middle, last)))

    return [(each.kind == "BATCH_TO_SPACE_ND" and folded(each)) or each for each in graph.operations]


def _dilated(spread: Site, plain: Site, gathered: Site) -> Operation | None:
    if not all(is_workable(site.call) and not site.call["nchw"] for site in (spread, plain, gathered)):
        return None
    block, shape = spread.call["block_shape"], geometry(plain.call)
    if block != gathered.call["block_shape"] or (shape.down.stride, shape.across.stride) != (1, 1):
        return None
    attrs = {**plain.operation.attrs, "padding": None}
    paddings, crops = margins_of(spread.call, "paddings"), margins_of(gathered.call, "crops")
    names = ("dilation_h", "pad_top", "pad_bottom"), ("dilation_w", "pad_left", "pad_right")
    for axis, sweep in enumerate((shape.down, shape.across)):
        dilation = sweep.dilation * block[axis]
        before = paddings[axis][0] + sweep.before * block[axis] - crops[axis][0]
        growth = gathered.call.output.extents[axis + 1] - spread.call.shape()[axis + 1]
        after = growth + (sweep.taps - 1) * dilation - before
        if min(before, after) < 0:
            return None
        attrs.update(zip(names[axis], (dilation, before, after), strict=True))
    inputs = spread.source(), *plain.operation.inputs[1:]
    operation = replace(plain.operation, inputs=inputs, outputs=gathered.operation.outputs, attrs=attrs)
    return operation if is_layer(site_of(plain.graph, operation)) else None
