"""Finds what some tests need from outside: models, conformance cases, and large packages."""

import importlib.util
import os
from pathlib import Path

import pytest


def data_path(*parts):
    """A path in NNSCHED_TEST_DATA. Without it the test is skipped, or fails where the data is required."""
    root = os.environ.get("NNSCHED_TEST_DATA")
    path = Path(root, *parts) if root else None
    if path is None or not path.exists():
        _go_without(f"needs {'/'.join(parts)} in the folder that NNSCHED_TEST_DATA names")
    return path


def needs(*modules):
    """Likewise for the packages of the `full-test` extra. It does not import them."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            _go_without(f"needs {module}, from the full-test extra")


def _go_without(reason):
    if os.environ.get("NNSCHED_REQUIRE_TEST_DATA"):
        pytest.fail(reason)
    pytest.skip(reason)
