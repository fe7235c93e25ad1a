"""The kit for device authors: seeded random graphs, and a check against the reference."""

from nnsched.testing.agreement import check_device
from nnsched.testing.graphs import random_graph

__all__ = ["check_device", "random_graph"]
