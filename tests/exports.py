"""Runs the corpus of PyTorch modules through both exporters: python -m tests.exports [NAME...]

Each file runs on the reference and the CPU, at two sets of extents, and must give what PyTorch gives or else
what ONNX Runtime gives, since exporters have faults of their own.
"""

import contextlib
import io
import itertools
import logging
import sys
import warnings

import numpy as np
import onnx
import torch
from torch.utils._pytree import tree_leaves

import nnsched
from nnsched.ops.reference import run_graph
from tests.onnx_files import assert_close, session_of
from tests.torch_corpus import CORPUS

EXPORTERS = ("torchscript", "dynamo")
SHARES = {"float32": 2e-4, "float16": 1e-2}
_EXTENTS = {"N": 2, "L": 6, "H": 8, "W": 10}, {"N": 3, "L": 5, "H": 11, "W": 7}


class ExportError(Exception):
    """PyTorch cannot run or export the module in this way, or the file is wrong in ONNX Runtime too."""


def _inputs(shapes, precision, extents):
    """The tensors, and for each the names of its open axes."""
    rng, tensors, axes = np.random.default_rng(0), [], []
    for words in (each.split() for each in shapes.split(", ")):
        dtype = np.dtype(words.pop(0) if len(words[0]) > 2 else precision)
        shape = [extents.get(word) or int(word) for word in words]
        values = rng.uniform(-1, 1, shape) if dtype.kind == "f" else rng.integers(0, 5, shape)
        tensors.append(torch.from_numpy(values.astype(dtype)))
        axes.append({axis: word for axis, word in enumerate(words) if word in extents})
    return tuple(tensors), axes


def _exported(module, inputs, axes, exporter):
    names = [f"x{at}" for at in range(len(inputs))]
    if exporter == "torchscript":
        file, free = io.BytesIO(), dict(zip(names, axes, strict=True))
        torch.onnx.export(module, inputs, file, input_names=names, dynamic_axes=free, dynamo=False)
        return file.getvalue()
    free = torch.export.ShapesCollection()
    for tensor, own in zip(inputs, axes, strict=True):
        free[tensor] = dict.fromkeys(own, torch.export.Dim.AUTO)
    shapes = free.dynamic_shapes(module, inputs)
    program = torch.onnx.export(module, inputs, input_names=names, dynamic_shapes=shapes, verbose=False)
    return program.model_proto.SerializeToString()


def _prepared(name, exporter, precision):
    """The file, and inputs with PyTorch's results."""
    torch.manual_seed(0)
    make, shapes = CORPUS[name]
    feeds = [_inputs(shapes, precision, each) for each in _EXTENTS]
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            module = make().eval().to(getattr(torch, precision))
            results = [[each.detach().numpy() for each in tree_leaves(module(*x))] for x, _ in feeds]
            file = _exported(module, *feeds[0], exporter)
    except Exception as failure:
        raise ExportError(type(failure).__name__) from failure
    return file, [([each.numpy() for each in x], y) for (x, _), y in zip(feeds, results, strict=True)]


def _peer_results(file, inputs):
    try:
        session = session_of(file)
        return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})
    except Exception:
        return None


def check(runtime, name, exporter, precision="float32"):
    file, cases = _prepared(name, exporter, precision)
    declared = (each.type.tensor_type.elem_type for each in onnx.load_from_string(file).graph.output)
    dtypes = list(map(onnx.helper.tensor_dtype_to_np_dtype, declared))  # An exporter may widen an output.
    for at, (inputs, expected) in enumerate(cases):
        try:
            if not at:
                model = nnsched.load(file)
                net = runtime.compile_sync(model, shapes=[each.shape for each in inputs])
            both = net.run_sync(*inputs), run_graph(model.graph, inputs)
        except nnsched.Error as error:
            if _peer_results(file, inputs) is not None:
                raise
            raise ExportError(f"ONNX Runtime fails too: {error}") from error
        for results in both:
            for position, (result, wanted) in enumerate(zip(results, expected, strict=True)):
                try:
                    assert_close(np.asarray(result), wanted.astype(dtypes[position]), SHARES[precision])
                except AssertionError:
                    if (second_opinion := _peer_results(file, inputs)) is None:
                        raise
                    assert_close(np.asarray(result), second_opinion[position], SHARES[precision])


def main(names):
    logging.disable(logging.CRITICAL)
    counts = dict.fromkeys(("agree", "skipped", "FAILED"), 0)
    with nnsched.Runtime() as runtime:
        for case in itertools.product(names or CORPUS, EXPORTERS, SHARES):
            outcome, detail = "agree", ""
            try:
                check(runtime, *case)
            except (ExportError, AssertionError, ValueError, nnsched.Error) as failure:
                outcome = "skipped" if isinstance(failure, ExportError) else "FAILED"
                detail = " ".join(str(failure).split())[:300]
            counts[outcome] += 1
            print(*case, outcome, detail, flush=True)
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.items()))
    return bool(counts["FAILED"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
