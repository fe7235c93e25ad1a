"""Each of the onnx package's node cases passes or is refused clearly, as the manual says."""

import re

import onnx
import pytest

from nnsched.model.onnx.operators import CONVERTERS
from scripts.onnx_table import PAGE, cases, operators
from tests.data import data_path
from tests.model.onnx.node_cases import needs_of, node_cases, outcomes, with_constants, without_rank

STALE = "run: python -m scripts.onnx_table"


def test_each_case_passes_or_is_refused():
    data_path()  # They take too long for the bare suite.
    needs, page = outcomes(node_cases()), PAGE.read_text()
    passed = [case for case in node_cases() if not needs[case.name]]
    assert len({node.op_type for case in passed for node in case.model.graph.node} & CONVERTERS.keys()) >= 120
    if f"in onnx {onnx.__version__}," not in page:
        pytest.skip("none went wrong, but the manual counts the cases of another version of onnx")
    assert cases(needs) in page, STALE


def test_the_cases_hold_with_constant_operands_and_open_extents():
    """Not those in float16, whose tolerance is one rounding, and so holds for one order of operations."""
    data_path()
    chosen = [
        case
        for case in node_cases()
        if not case.name.endswith("_expanded")
        and case.model.graph.output[0].type.tensor_type.elem_type != onnx.TensorProto.FLOAT16
    ]
    assert sum(not needs for needs in outcomes(chosen, with_constants).values()) > len(chosen) / 2


def test_a_sample_of_the_cases_holds_for_an_input_of_unknown_rank():
    data_path()
    chosen = [case for case in node_cases() if case.model.graph.input and "_expanded" not in case.name][::12]
    chosen = [case for case in chosen if not any(needs_of(case)) and "16" not in case.name]
    assert len(chosen) > 50
    assert not any(outcomes(chosen, without_rank).values())


def test_the_manual_lists_the_operators():
    assert operators() in PAGE.read_text(), STALE


def test_the_code_in_the_manual_runs():
    (source,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert "assert" in source
    exec(source, {})
