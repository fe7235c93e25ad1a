"""Grows an ONNX graph, with ONNX Runtime as the peer."""

import math
from functools import lru_cache, partial

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, printer

from tests.differential.trace import RejectedError, Step, Trace, Value, is_float, needs

_CURVES = {
    "Elu",
    "Erf",
    "GRU",
    "Gelu",
    "HardSigmoid",
    "LSTM",
    "LogSoftmax",
    "RNN",
    "Sigmoid",
    "Softplus",
    "Tanh",
}
_EXACT = """Abs ArgMax Cast Ceil Clip Compress Concat ConstantOfShape DepthToSpace DequantizeLinear Expand
    Flatten Floor Gather GatherElements GatherND Greater IsNaN Less Loop Max MaxPool Min Neg NonZero Pad
    QuantizeLinear Range ReduceMax ReduceMin Relu Reshape Round ScatterND Shape Slice SpaceToDepth Split
    Squeeze Tile TopK Transpose Trilu Unsqueeze Where"""


class OnnxTrace(Trace):
    def __init__(self, seed):
        super().__init__(seed)
        self.opset, self.dtype = self.pick(17, 21), np.dtype(self.pick("f4", "f4", "f2"))
        self.code = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.has_extremes, self.may_be_empty = self.chance(0.35), self.chance(0.1)

    def extreme(self):
        largest = np.finfo(self.dtype).max
        return self.pick(-largest, largest, -np.inf, np.inf, np.nan, 0.0, -0.0, largest**0.5 * 2)

    def input(self, shapes):
        """It takes a shape for each run. Multiples of a quarter give exact sums, and ties."""
        scale, offset = self.pick((1, 0), (1, 0), (3, 0), (100, 0), (2, 300))
        arrays = [self.numbers.normal(offset, scale, shape) for shape in shapes]
        arrays = [np.round(array * 4) / 4 for array in arrays] if self.chance(0.3) else arrays
        arrays = [np.array(array, self.dtype) for array in arrays]
        for array in arrays * self.pick(1, 2, 4) * self.has_extremes:
            if array.size:
                array.flat[self.rng.randrange(array.size)] = self.extreme()
        return self.given(arrays)

    def given(self, arrays):
        self.inputs.append(Value(arrays))
        return self.inputs[-1]

    def constant(self, numbers, dtype=None):
        """Python's floats take the graph's type."""
        if dtype is None and np.asarray(numbers).dtype == np.float64:
            dtype = self.dtype
        with np.errstate(over="ignore"):
            return Value([np.array(numbers, dtype)] * self.runs, is_constant=True)

    def weights(self, *shape):
        return self.constant(self.numbers.uniform(-1, 1, shape))

    def __call__(self, kind, *inputs, outputs=1, is_exact=False, role=None, **attrs):
        inputs = [each if each is None or isinstance(each, Value) else self.constant(each) for each in inputs]
        needs(all(_has_one_answer(kind, attrs, array) for array in inputs[0].arrays))
        names = ["" if each is None else f"i{at}" for at, each in enumerate(inputs)]
        node = helper.make_node(kind, names, [f"o{at}" for at in range(outputs)], **attrs)
        compute = partial(_computed, node, self.opset)
        floor = 2e-7 * (kind in _CURVES)
        rounds = not is_exact and kind not in _EXACT.split()
        results = self.take(Step(kind, inputs, attrs, compute, rounds, floor, role))
        return results[0] if outputs == 1 else results

    def reduced(self, kind, x, axes, keep=True):
        if self.opset >= 18 or kind == "ReduceSum":
            return self(kind, x, axes, keepdims=int(keep))
        return self(kind, x, axes=axes, keepdims=int(keep))

    def own_variants(self):
        return [_in_float32, _as_attention]

    def worded(self, attrs):
        return " ".join(printer.to_text(attrs["body"]).split()) if "body" in attrs else super().worded(attrs)

    def file(self):
        made = [value for step in self.steps for value in step.outputs]
        constants = {each: None for step in self.steps for each in step.inputs if each and each.is_constant}
        names = {None: "", **{value: f"t{at}" for at, value in enumerate([*self.inputs, *made, *constants])}}

        def declared(value):
            """Axes that vary together share a symbol, as in an export."""
            columns = zip(*(array.shape for array in value.arrays), strict=True)
            shape = [each[0] if len(set(each)) == 1 else "_".join(map(str, ("n", *each))) for each in columns]
            return _declared(names[value], value.dtype, shape)

        graph = helper.make_graph(
            [
                helper.make_node(
                    s.kind, list(map(names.get, s.inputs)), list(map(names.get, s.outputs)), **s.attrs
                )
                for s in self.steps
            ],
            "random",
            list(map(declared, self.inputs)),
            list(map(declared, self.outputs)),
            [numpy_helper.from_array(value.arrays[0], names[value]) for value in constants],
        )
        return _file(graph, self.opset)


def _has_one_answer(kind, attrs, x):
    """False where the specification leaves the result open, or one side is known to depart from it."""
    if kind == "MaxPool" and np.isneginf(x).any():
        return False  # Its definition takes the window's maximum, but ONNX Runtime stops at the lowest float.
    if kind == "InstanceNormalization":
        # By its formula a lone element gives just the bias. ONNX Runtime scales before it subtracts the mean.
        return math.prod(x.shape[2:]) > 1
    if kind in ("ArgMax", "MaxPool", "QuantizeLinear", "ReduceMax", "ReduceMin", "TopK"):
        return not np.isnan(x).any()  # Their definitions do not say what becomes of NaN.
    if kind in ("GlobalAveragePool", "ReduceMean"):
        # Its definition calls the mean of nothing undefined, and leaves open whether the sum overflows.
        return x.size and abs(x[np.isfinite(x)]).sum(dtype=np.float64) <= np.finfo(np.float32).max
    if kind == "ConvTranspose":
        return np.isfinite(x).all()  # The manual says that a NaN may reach a few more outputs here.
    if kind == "Resize":
        # Its definition leaves open whether a pixel of weight 0 is read. The manual refuses an empty image.
        return min(x.shape[2:]) and (attrs["mode"] == "nearest" or np.isfinite(x).all())
    if kind in ("GRU", "LSTM", "RNN"):
        # By the definitions' equations a NaN spreads, but ONNX Runtime's tanh and sigmoid give a number.
        return np.isfinite(x).all()
    return True


def _declared(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _file(graph, opset):
    imports = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()


@lru_cache(256)
def _session(file):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"], enable_fallback=False)


def _computed(node, opset, arrays):
    feeds = {name: np.asarray(array) for name, array in zip(node.input, arrays, strict=True) if name}
    inputs = [_declared(name, array.dtype, [None] * array.ndim) for name, array in feeds.items()]
    graph = helper.make_graph(
        [node], "one", inputs, list(map(helper.make_empty_tensor_value_info, node.output))
    )
    try:
        return _session(_file(graph, opset)).run(None, feeds)
    except Exception as failure:  # Its errors share no other base.
        raise RejectedError(str(failure)) from failure


def _in_float32(step, arrays):
    """A fused operation need not round to float16 on its way. A body has its types built in."""
    dtype = step.outputs[0].dtype if "body" in step.attrs else np.float32
    return step.compute([array.astype(dtype) if is_float(array) else array for array in arrays])


def _as_attention(step, arrays):
    """As the manual has it, a mask excludes a key and its value, and a wholly masked row gives zeros."""
    (result, *others), (first, second, *_) = step.compute(arrays), (*arrays, None)
    if step.role == "mask":
        result = np.where(np.float64(second) <= -1e20, second, result)
    elif step.role == "odds":
        result = np.where((first == -np.inf).all(step.attrs["axis"], keepdims=True), 0, result)
    elif step.role == "blend" and not np.isfinite(second).all():
        odds = first[..., None]
        result = np.where(odds == 0, 0, odds * second[..., None, :, :]).sum(-2)
    return [result, *others]
