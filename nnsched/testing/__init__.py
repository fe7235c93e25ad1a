"""The kit for device authors: seeded random graphs, and checks against the reference."""

from nnsched.testing.agreement import check_device
from nnsched.testing.departure import check_model
from nnsched.testing.graphs import random_graph

__all__ = ["check_device", "check_model", "random_graph"]
