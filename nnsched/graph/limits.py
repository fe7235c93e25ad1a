"""The largest model that nnsched accepts. Real ones stay far below."""

MAX_RANK = 8
MAX_TENSOR_BYTES = 2**31 - 1
MAX_OPERATIONS = 200_000
MAX_TENSORS = 1_000_000
"""For both of these, a subgraph counts once for each use."""
MAX_NESTING = 16
MAX_CONSTANT_GROWTH = 32
SPARE_CONSTANT_BYTES = 2**26
"""A file's constants and variables may take that many times its size, and this much more."""
