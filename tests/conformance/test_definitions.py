"""The signatures and numpy definitions against Android's cases, with no runtime in between."""

import json
from dataclasses import replace

import pytest

from nnsched.core.errors import Error
from nnsched.ops.calls import feature_level
from nnsched.ops.reference import run_graph
from nnsched.ops.registry import signatures
from tests.conformance.cases import (
    all_cases,
    cases_ending_in,
    check_each,
    check_outputs,
    graph_of,
    inputs_of,
    variations,
)
from tests.data import data_path

NNAPI_KINDS = sorted(name for name, signature in signatures().items() if signature.forms)


def test_the_operations_with_forms_are_those_of_nnapi_from_their_levels():
    introduced = json.loads(data_path("nnapi-cases", "codes.json").read_text())["operations_introduced"]
    assert len(introduced) == 106
    assert {kind: signatures()[kind].introduced.ordinal for kind in NNAPI_KINDS} == introduced


def test_every_case_is_reached():
    assert sum(len(cases_ending_in(kind)) for kind in NNAPI_KINDS) == len(all_cases()) == 6958


@pytest.mark.parametrize("kind", NNAPI_KINDS)
def test_results(kind):
    def check(case):
        if case["expect_failure"]:
            try:
                run_graph(graph_of(case), inputs_of(case), loop_timeout=0.05)
            except Error:
                return
            raise AssertionError("it should have failed")
        check_outputs(case, run_graph(graph_of(case), inputs_of(case)))

    check_each([each for case in cases_ending_in(kind) for each in variations(case)], check)


@pytest.mark.parametrize("kind", NNAPI_KINDS)
def test_feature_levels(kind):
    def check(case):
        graph = replace(graph_of(case), relaxed=False)
        level = max(feature_level(graph, operation) for operation in graph.operations).ordinal
        # This one file of cases predates the rule that arguments at their defaults are dropped.
        overstated = case["spec"] == "V1_2/conv2d_v1_2" and (level, case["min_feature_level"]) == (1, 3)
        assert level == case["min_feature_level"] or overstated

    stated = [
        case for case in cases_ending_in(kind) if case["min_feature_level"] and not case["expect_failure"]
    ]
    check_each(stated, check)
