"""Finds the models and conformance cases that are kept outside the repository."""

import os
from pathlib import Path

import pytest


def data_path(*parts):
    """A path in NNSCHED_TEST_DATA. Without it the test is skipped, or fails where the data is required."""
    root = os.environ.get("NNSCHED_TEST_DATA")
    path = Path(root, *parts) if root else None
    if path is not None and path.exists():
        return path
    reason = f"needs {'/'.join(parts)} in the folder that NNSCHED_TEST_DATA names"
    if os.environ.get("NNSCHED_REQUIRE_TEST_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)
