"""A Ray cluster of our own, which listens on loopback alone and contacts no other host."""

import os
import secrets
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
NODE = {
    "node_ip_address": "127.0.0.1",
    "resources": {"TPU": 0},  # On finding one, Ray would ask the cloud's metadata service about it.
    "object_store_memory": 100 << 20,
}


@contextmanager
def local_ray(cpus):
    """Joins a new cluster of one node, to which more can be added with `cluster.add_node(**NODE)`."""
    assert "ray" not in sys.modules, "Ray reads its settings when it is imported"
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ):
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]
        os.environ.update(
            RAY_USAGE_STATS_ENABLED="0",
            # Despite its name it counts on Linux. Without it, Ray swaps 127.0.0.1 for a public address.
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_TMPDIR=folder,
            PYTHONPATH=str(ROOT),
        )
        import ray
        from ray.cluster_utils import Cluster

        # Even with the dashboard and usage reports off, this server would probe for cloud metadata.
        with mock.patch("ray._private.node.Node.start_api_server"):
            cluster = Cluster()
            try:
                cluster.add_node(**NODE, num_cpus=cpus, include_dashboard=False, no_monitor=True)
                ray.init(cluster.address, _node_ip_address="127.0.0.1")
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
