"""Motifs whose extents are worked out in the run: from other extents, from data, or by control flow."""

import numpy as np
from onnx import TensorProto, numpy_helper, parser

from tests.differential.trace import needs


def extent(g, x, axis):
    """A list of one."""
    return g("Gather", g("Shape", x), [axis])


def size(g, x, axis):
    """Arithmetic on an extent, or else a small number that the caller gives."""
    if g.chance(0.15):
        return g.given([np.array([g.pick(-1, 0, 1, 2, 3, 5)]) for _ in x.arrays])
    n = extent(g, x, axis if g.chance(0.8) else g.axis(x))
    for _ in range(g.pick(0, 1, 1, 2, 3)):
        match g.pick("constant", "constant", "constant", "extent", "negative", "real"):
            case "constant":
                n = g(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"), n, [g.pick(1, 2, 2, 3, 4, -2)])
            case "extent":
                n = g(g.pick("Add", "Sub", "Min", "Max"), n, extent(g, x, g.axis(x)))
            case "negative":
                n = g("Neg", n) if g.chance(0.6) else g("Where", g("Less", n, [3]), [1], n)
            case _:
                factor = np.float32([g.pick(0.5, 0.75, 1.5)])
                real = g("Mul", g("Cast", n, to=TensorProto.FLOAT), factor, is_exact=True)
                n = g("Cast", g(g.pick("Floor", "Ceil", "Round"), real), to=TensorProto.INT64)
    return n


def along(g, x, axis, chosen, other):
    """A list with an entry for each axis."""
    return g("Concat", *(chosen if at == axis % x.rank else [other] for at in range(x.rank)), axis=0)


def crop(g, x):
    axis, step = g.axis(x), g.pick(1, 1, 1, 2, -1, -2)
    first, last = ([0], [2**63 - 1]) if step > 0 else ([-1], [-(2**63)])
    start, end = g.pick(*[(first, size(g, x, axis))] * 2, (size(g, x, axis), last))
    return g("Slice", x, start, end, [axis], [step])


def pad_by_size(g, x):
    """To a multiple, or by any amount. A negative one crops."""
    axis = g.axis(x)
    amount = g("Mod", g("Neg", extent(g, x, axis)), [4]) if g.chance(0.5) else size(g, x, axis)
    needs(all(-array.shape[axis] < n < 40 for array, n in zip(x.arrays, amount.arrays, strict=True)))
    sides = g.rng.sample([along(g, x, axis, amount, 0), [0] * x.rank], 2)
    return g("Pad", x, g("Concat", *sides, axis=0), mode=g.pick("constant", "constant", "edge"))


def positions(g, x):
    axis = g.axis(x) % x.rank
    if g.chance(0.5):
        steps = g("Range", g.pick(0, 1, -1), g("Squeeze", size(g, x, axis)), g.pick(1, 2))
        return g("Gather", x, steps, axis=axis)
    steps = g("Range", 0, g("Squeeze", extent(g, x, axis)), 1)
    steps = g("Reshape", steps, [-1, *[1] * (x.rank - 1 - axis)])
    if g.chance(0.5):
        return g("Where", g("Less", steps, size(g, x, axis)), x, 0.0)
    return g("Add", x, g("Cast", steps, to=g.code))


def triangle(g, x):
    return g("Trilu", x, g.pick(0, 1, -1, g("Squeeze", size(g, x, -1))), upper=g.pick(0, 1))


def repeat(g, x):
    axis = g.axis(x)
    if g.chance(0.5):
        filling = numpy_helper.from_array(np.array([g.pick(0, 1.5)], g.dtype))
        block = g("ConstantOfShape", g("Shape", x), value=filling)
        return g("Concat", *g.rng.sample([x, block], 2), axis=axis)
    count = size(g, x, axis)
    needs(all(0 <= n < 9 for n in count.arrays))
    if g.chance(0.5):
        return g("Tile", x, along(g, x, axis, count, 1))
    return g("Expand", x, g("Concat", count, g("Shape", x), axis=0))


def halves(g, x):
    axis = g.axis(x)
    first = g("Div", extent(g, x, axis), [g.pick(2, 3)])
    sizes = g("Concat", first, g("Sub", extent(g, x, axis), first), axis=0)
    parts = g("Split", x, sizes, axis=axis, outputs=2)
    return g("Concat", *parts[::-1], axis=axis) if g.chance(0.5) else parts[1]


def filtered(g, x):
    axis = g.axis(x)
    kept = g.given([g.numbers.random(array.shape[axis]) < 0.75 for array in x.arrays])
    if g.chance(0.5):
        return g("Compress", x, kept, axis=axis)
    return g("Gather", x, g("Squeeze", g("NonZero", kept), [0]), axis=axis)


def ranked(g, x):
    axis = g.axis(x)
    count = g.pick([1], extent(g, x, axis), g("Min", extent(g, x, axis), [3]))
    return g("TopK", x, count, axis=axis, largest=g.pick(0, 1), outputs=2)[0]


def indexed(g, x):
    """Each index occurs once, since the order of updates is left open."""
    axis = g.axis(x)
    orders = [g.numbers.random(array.shape).argsort(axis) for array in x.arrays]
    indices = g.given([each - each.shape[axis] * g.pick(0, 1) for each in orders])
    match g.pick("gather", "scatter", "rows"):
        case "gather":
            return g("GatherElements", x, indices, axis=axis)
        case "scatter":
            how = g.pick("none", "add", "mul")
            return g("ScatterElements", g.partner(x), indices, x, axis=axis, reduction=how)
    rows = g.given([g.numbers.permutation(len(array))[:2, None] for array in x.arrays])
    return g("ScatterND", x, rows, g("Neg", g("GatherND", x, rows)))


def _body(g, inputs, outputs, nodes):
    """`T` stands for the graph's type at any rank."""
    text = f"body ({inputs}) => ({outputs}) {{ {nodes} }}"
    return parser.parse_graph(text.replace("T ", "float16[] " if g.dtype == np.float16 else "float[] "))


def loop(g, x):
    """What it carries keeps its shape, grows or shrinks. The body may branch, and may pile up its results."""
    axis = g.axis(x)
    joining = f"Concat <axis = {axis}> (v, v)"
    change = g.pick(
        "w = Neg (v)",
        f"w = {joining}",
        f"a = Constant <value_ints = [{axis}]> () b = Constant <value_ints = [0]> () "
        "c = Constant <value_ints = [99]> () d = Constant <value_ints = [2]> () w = Slice (v, b, c, a, d)",
        "odd = Cast <to = 9> (at) w = If (odd) <then_branch = yes () => (T p) { p = Abs (v) }, "
        f"else_branch = no () => (T q) {{ q = {g.pick('Neg (v)', joining)} }}>",
    )
    nodes = f"more = Identity (go) {change} row = Abs (w)"
    count = g.pick(2, g.given([np.array(g.pick(1, 2, 3)) for _ in x.arrays]))
    if g.chance(0.3):
        # The rows must all have one shape, but ONNX Runtime compares only their sizes.
        needs(all(array.size for array in x.arrays))
        body = _body(g, "int64 at, bool go, T v", "bool more, T w, T row", nodes)
        return g("Loop", count, True, x, body=body, outputs=2)[1]
    return g("Loop", count, True, x, body=_body(g, "int64 at, bool go, T v", "bool more, T w", nodes))


def scan(g, x):
    needs(x.rank > 1 and all(array.size for array in x.arrays))
    axis = g.axis(x) % x.rank
    body = _body(g, "T s, T v", "T t, T row", "t = Sub (v, s) row = Abs (t)")
    attrs = {"scan_input_axes": [axis], "scan_input_directions": [g.pick(0, 1)], "num_scan_inputs": 1}
    return g.pick(*g("Scan", g("Gather", x, 0, axis=axis), x, body=body, outputs=2, **attrs))


MOTIFS = {
    **dict.fromkeys((crop, positions), 2),
    **dict.fromkeys((pad_by_size, triangle, repeat, halves, filtered, ranked, indexed, loop), 1),
    scan: 0.5,
}
