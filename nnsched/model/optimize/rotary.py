"""Makes rotary embeddings."""

from nnsched.model.optimize.extents import product
from nnsched.model.optimize.movement import expanded, inverse, joined, reshaped, transposed, with_rank
from nnsched.model.optimize.values import Value


def for_each_channel(table: Value, interleaved: bool) -> Value:
    """From a table with an entry for each pair of channels."""
    if not interleaved:
        return joined([table, table], -1)
    return reshaped(joined([expanded(table, -1)] * 2, -1), (*table.dims[:-1], product((2, table.dims[-1]))))


def rotated(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """It goes ahead of a transposition that leaves the rows whole, which attention may then undo."""
    node = x.made_by("TRANSPOSE")
    if not node or node["perm"][-1] != x.rank - 1 or cos.rank > x.rank:
        return x.apply("ROTARY_EMBEDDING", cos, sin, interleaved=interleaved)
    cos, sin = (transposed(with_rank(each, x.rank), inverse(node["perm"])) for each in (cos, sin))
    return transposed(rotated(node.source, cos, sin, interleaved), node["perm"])
