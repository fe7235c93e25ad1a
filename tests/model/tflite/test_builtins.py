"""Every builtin operator against LiteRT's reference kernels, on files of one operator."""

import numpy as np
import pytest

from nnsched.model.tflite import control, recurrent, spectra
from nnsched.model.tflite.builtins import BUILTINS
from tests.model.tflite.one_operation import KEPT, QUANTIZED, Bias, Data, Given, Weights, case, generate
from tests.tflite_files import run_litert

X, ROW, IMAGE, SCALAR = Data((2, 3, 4)), Data((4,)), Data((2, 6, 8, 4)), Data(())
POSITIVE, DIVISOR = Data((2, 3, 4), 0.5, 4), Data((4,), 1, 4)
FLAGS = Given(np.random.default_rng(1).random((2, 3, 4)) < 0.5)
BOXES = Given(np.sort(np.random.default_rng(2).random((12, 2, 2), np.float32), 1).reshape(12, 4))
SCORES = Data((12,), 0, 1)
I32, I64, F32, BOOL = np.int32, np.int64, np.float32, np.bool_
Q, MOVED = "f32 u8 i8 i16", "f32 u8 i8 i16 i32 i64"
SAME, VALID, RELU, RELU1, RELU6 = 0, 1, 1, 2, 3
PROBABILITY = {"u8": (1 / 256, 0), "i8": (1 / 256, -128), "i16": (1 / 32768, 0)}
UNIT = {"u8": (1 / 128, 128), "i8": (1 / 128, 0), "i16": (1 / 32768, 0)}


def moved(name, variants, *operands, outputs=1, **more):
    return case(name, variants, *operands, outputs=[KEPT] * outputs, **more)


def window(options, padding, stride_h=1, stride_w=1, activation=0, **more):
    steps = {"strideH": stride_h, "strideW": stride_w, "fusedActivationFunction": activation}
    return {"options": options, "padding": padding, **steps, **more}


def pool(*args):
    return window("Pool2D", *args, filterHeight=3, filterWidth=2)


def fused(options, activation=0, **more):
    return {"options": options, "fusedActivationFunction": activation, **more}


def strided(variants, *operands, **masks):
    return moved("STRIDED_SLICE", variants, X, *operands, options="StridedSlice", **masks)


def dense(variants, *operands, **more):
    return case("FULLY_CONNECTED", variants, *operands, options="FullyConnected", **more)


FILTER, DEPTHWISE = Weights((5, 3, 2, 4), 0), Weights((1, 3, 3, 8), 3)
DILATED = {"dilationHFactor": 2, "dilationWFactor": 3}
MARGINS = [[0, 1], [2, 0], [1, 2]]

ELEMENTWISE = [
    *(case(name, "f32", X) for name in ("CEIL", "COS", "ELU", "FLOOR", "ROUND", "SIN", "SQUARE")),
    *(case(name, Q, X) for name in ("RELU", "RELU6")),
    *(case(name, "f32 u8 i8", X) for name in ("HARD_SWISH", "RELU_0_TO_1", "RELU_N1_TO_1")),
    *(case(name, "f32 i8", POSITIVE) for name in ("LOG", "RSQRT", "SQRT")),
    *(case("GELU", "f32 u8 i8", X, options="Gelu", approximate=each) for each in (False, True)),
    case("ABS", "f32 i8 i16 i32", X),
    case("EXP", "f32 i8", X),
    case("NEG", "f32 i32 i64", X),
    case("SIGN", "f32 i32", X),
    case("LEAKY_RELU", Q, X, options="LeakyRelu", alpha=0.3),
    case("LOGISTIC", Q, X, outputs=[PROBABILITY]),
    case("TANH", Q, X, outputs=[UNIT]),
    case("ADD", MOVED, X, ROW, **fused("Add", RELU, potScaleInt16=False)),
    case("SUB", MOVED, ROW, X, **fused("Sub", RELU1, potScaleInt16=False)),
    case("MUL", MOVED, X, SCALAR, **fused("Mul", RELU6)),
    case("DIV", "f32 u8 i32", X, DIVISOR, **fused("Div")),
    *(case(name, "f32 i32", X, DIVISOR) for name in ("FLOOR_DIV", "FLOOR_MOD")),
    *(moved(name, MOVED, X, ROW) for name in ("MAXIMUM", "MINIMUM")),
    case("POW", "f32 i32", POSITIVE, DIVISOR),
    case("ATAN2", "f32", X, X),
    case("BITWISE_XOR", "i32", X, ROW),
    case("RIGHT_SHIFT", "i32", Data((4,), -99, 99), DIVISOR),
    case("SQUARED_DIFFERENCE", "f32 i8 i32", X, ROW),
    case("PRELU", "f32 u8 i8", X, Weights((4,))),
    case("ADD_N", "f32 i32", X, X, X),
    *(
        case(name, "f32 u8 i8 i32 i64", X, ROW, outputs=[BOOL])
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    *(case(name, "bool", X, ROW) for name in ("LOGICAL_AND", "LOGICAL_OR")),
    case("LOGICAL_NOT", "bool", X),
    moved("SELECT", MOVED, FLAGS, X, X),
    moved("SELECT_V2", MOVED, FLAGS, ROW, X),
    *(case("CAST", "f32 i32 i64 bool", X, outputs=[each]) for each in (F32, I32, I64, BOOL)),
    case("BITCAST", "f32 i32", X, outputs=[np.uint8]),
    case("DEQUANTIZE", "u8 i8 i16", X, outputs=[F32]),
    case("QUANTIZE", "u8 i8 i16", X, outputs=[{"u8": (0.05, 99), "i8": (0.02, 9), "i16": (0.001, 0)}]),
]

LAYERS = [
    case("CONV_2D", f"{Q} hybrid", IMAGE, FILTER, Bias(5), **window("Conv2D", SAME, 2, 1, RELU6)),
    case("CONV_2D", Q, IMAGE, FILTER, Bias(5), **window("Conv2D", VALID, **DILATED)),
    case("CONV_2D", Q, IMAGE, Weights((6, 3, 3, 2), 0), Bias(6), **window("Conv2D", SAME)),
    case(
        "DEPTHWISE_CONV_2D",
        f"{Q} hybrid",
        IMAGE,
        DEPTHWISE,
        Bias(8),
        **window("DepthwiseConv2D", SAME, 2, 3, depthMultiplier=2),
    ),
    case(
        "DEPTHWISE_CONV_2D",
        "f32",
        IMAGE,
        DEPTHWISE,
        Bias(8),
        **window("DepthwiseConv2D", VALID, depthMultiplier=2, **DILATED),
    ),
    case(
        "TRANSPOSE_CONV",
        f"{Q} late",
        [2, 12, 16, 5],
        FILTER,
        IMAGE,
        Bias(5),
        **window("TransposeConv", SAME, 2, 2, RELU),
    ),
    case("TRANSPOSE_CONV", "f32", [2, 13, 23, 5], FILTER, IMAGE, **window("TransposeConv", VALID, 2, 3)),
    dense(f"{Q} hybrid", X, Weights((5, 12)), Bias(5), fusedActivationFunction=RELU),
    dense("f32 i8 i16 hybrid", X, Weights((5, 4), 0), Bias(5), keepNumDims=True),
    dense("f32 i8", X, Weights((5, 4)), None),
    case("BATCH_MATMUL", "f32 i8 i16", X, Data((1, 5, 4)), options="BatchMatMul", adjY=True),
    case("BATCH_MATMUL", "f32 i8 hybrid", X, Weights((3, 5)), options="BatchMatMul", adjX=True),
    case("EMBEDDING_LOOKUP", "f32 hybrid", Given(I32([4, 0, 4])), Weights((6, 3))),
    moved("AVERAGE_POOL_2D", Q, IMAGE, **pool(SAME, 2, 1)),
    moved("MAX_POOL_2D", Q, IMAGE, **pool(VALID, 1, 2, RELU1)),
    moved("L2_POOL_2D", "f32", IMAGE, **pool(SAME)),
    case("SOFTMAX", "f32 u8 i8", X, outputs=[PROBABILITY], options="Softmax", beta=0.7),
    case("LOG_SOFTMAX", "f32 u8 i8", X, outputs=[{"u8": (1 / 16, 255), "i8": (1 / 16, 127)}]),
    case("L2_NORMALIZATION", "f32 u8 i8", X, outputs=[UNIT], options="L2Norm"),
    case(
        "LOCAL_RESPONSE_NORMALIZATION",
        "f32",
        IMAGE,
        options="LocalResponseNormalization",
        radius=1,
        bias=2,
        alpha=0.3,
        beta=0.6,
    ),
    moved("RESIZE_BILINEAR", "f32 u8 late", IMAGE, [9, 5], options="ResizeBilinear", alignCorners=True),
    moved(
        "RESIZE_BILINEAR", "f32 u8 i8 i16", IMAGE, [12, 16], options="ResizeBilinear", halfPixelCenters=True
    ),
    moved(
        "RESIZE_NEAREST_NEIGHBOR",
        f"{Q} late",
        IMAGE,
        [9, 5],
        options="ResizeNearestNeighbor",
        halfPixelCenters=True,
    ),
]

REDUCTIONS = [
    case("MEAN", f"{MOVED} late", X, [0, -1], options="Reducer", keepDims=True),
    case("MEAN", "f32", X, [0, 1, 2], options="Reducer"),
    case("SUM", f"{MOVED} late", X, 1, options="Reducer"),
    case("REDUCE_PROD", "f32 i32 i64", X, [1], options="Reducer"),
    *(moved(name, MOVED, X, [2, 0], options="Reducer") for name in ("REDUCE_MAX", "REDUCE_MIN")),
    *(case(name, "bool", X, [0], options="Reducer") for name in ("REDUCE_ALL", "REDUCE_ANY")),
    case("ARG_MAX", "f32 u8 i8 i32 late", X, [1], outputs=[I64], options="ArgMax", outputType=4),
    case("ARG_MIN", "f32 u8 i8 i32", ROW, 0, outputs=[I32], options="ArgMin", outputType=2),
    case("CUMSUM", "f32 i32 i64 late", X, 1, options="Cumsum", exclusive=True),
    case("CUMSUM", "f32", X, -1, options="Cumsum", reverse=True),
    case("SEGMENT_SUM", "f32 i32", Data((4, 3)), Given(I32([0, 0, 1, 2]))),
    case("TOPK_V2", f"{MOVED} late", X, 3, outputs=[KEPT, I32]),
    case("UNIQUE", "f32 i32 i64", Data((20,)), outputs=[KEPT, I32], options="Unique"),
    case("WHERE", "bool f32 i32", X, outputs=[I64]),
    case("NON_MAX_SUPPRESSION_V4", "f32 late", BOXES, SCORES, 4, 0.2, 0.1, outputs=[I32, I32]),
    case("NON_MAX_SUPPRESSION_V5", "f32 late", BOXES, SCORES, 4, 0.6, 0.1, 0.5, outputs=[I32, F32, I32]),
    case("LSH_PROJECTION", "i32", [[0.1, 0.7], [-0.3, 0.4]], X, [0.5, -1.0], options="LSHProjection", type=1),
    case("LSH_PROJECTION", "i32", [[0.1, 0.7], [-0.3, 0.4]], X, options="LSHProjection", type=2),
]

MOVEMENT = [
    moved("RESHAPE", f"{MOVED} bool late", X, [4, -1]),
    moved("RESHAPE", "f32", X, options="Reshape", newShape=[6, 4]),
    moved("RESHAPE", "f32", Data((1, 1)), options="Reshape", newShape=[0]),
    moved("SQUEEZE", MOVED, Data((1, 3, 1)), options="Squeeze", squeezeDims=[-1]),
    moved("SQUEEZE", "f32", Data((1, 1)), options="Squeeze"),
    moved("EXPAND_DIMS", f"{MOVED} late", X, -2),
    moved("CONCATENATION", f"{MOVED} bool", X, Data((2, 1, 4)), options="Concatenation", axis=-2),
    case("CONCATENATION", "u8", X, POSITIVE, options="Concatenation"),
    moved("PACK", MOVED, X, X, options="Pack", valuesCount=2, axis=1),
    moved("PACK", "i32", SCALAR, SCALAR, options="Pack", valuesCount=2),
    moved("UNPACK", f"{Q} i32 bool", X, outputs=3, options="Unpack", num=3, axis=1),
    moved("SPLIT", f"{Q} i32 late", 2, X, outputs=2, options="Split", numSplits=2),
    moved("SPLIT_V", f"{MOVED} late", X, [1, -1], 2, outputs=2, options="SplitV", numSplits=2),
    moved("PAD", f"{MOVED} late", X, MARGINS),
    moved("PAD", "f32", X, I64(MARGINS)),
    moved("PADV2", "f32 late", X, MARGINS, 1.5),
    moved("PADV2", MOVED, X, MARGINS, SCALAR),
    *(moved("MIRROR_PAD", f"{MOVED} late", X, MARGINS, options="MirrorPad", mode=each) for each in (0, 1)),
    moved("SLICE", f"{MOVED} late", X, [1, 0, 1], [1, -1, 2]),
    strided(f"{MOVED} late", [0, 2, 3], [9, 3, 0], [1, 1, -2], beginMask=1, endMask=4, shrinkAxisMask=2),
    strided("f32", [0, 0, 1], [0, 0, 3], [1, 1, 1], ellipsisMask=1, newAxisMask=2),
    strided("f32", [1, 1, 1], [2, 2, 2], [1, 1, 1], shrinkAxisMask=7),
    strided("f32", [0, 1, 1], [1, 2, 2], [1, 1, 1], offset=True),
    moved("DYNAMIC_UPDATE_SLICE", "f32 i8 i32 i64", X, Data((1, 2, 2)), Given(I32([1, 2, 1]))),
    moved("TRANSPOSE", f"{MOVED} late", X, [2, 0, 1]),
    moved("REVERSE_V2", f"{MOVED} late", X, [1]),
    moved("REVERSE_SEQUENCE", "f32 i32 i64", X, Given(I32([3, 2])), options="ReverseSequence", seqDim=2),
    moved("TILE", "f32 u8 i8 i32 i64 late", X, [1, 2, 3]),
    moved("BROADCAST_TO", f"{MOVED} late", ROW, [2, 3, 4]),
    moved("DEPTH_TO_SPACE", "f32 u8 i8 i32 i64", IMAGE, options="DepthToSpace", blockSize=2),
    moved("SPACE_TO_DEPTH", "f32 u8 i8 i32 i64", IMAGE, options="SpaceToDepth", blockSize=2),
    moved("SPACE_TO_BATCH_ND", f"{MOVED} late", IMAGE, [2, 3], [[1, 1], [0, 1]]),
    moved("BATCH_TO_SPACE_ND", f"{MOVED} late", IMAGE, [2, 1], [[1, 0], [0, 2]]),
    moved("GATHER", MOVED, X, Given(I64([[2, 0]])), options="Gather", axis=1),
    moved("GATHER", "f32", X, Given(I32([[2], [0]])), options="Gather", axis=2, batchDims=1),
    moved("GATHER_ND", MOVED, X, Given(I32([[1, 2], [0, 0]]))),
    moved("SCATTER_ND", "f32 i32 i64 late", Given(I32([[3], [0], [3]])), Data((3, 4)), [5, 4]),
    moved(
        "SPARSE_TO_DENSE",
        "f32 i32 i64 late",
        Given(I32([0, 2, 3, 5])),
        [7],
        ROW,
        SCALAR,
        options="SparseToDense",
    ),
    case("HASHTABLE_LOOKUP", "f32 i32", Given(I32([7, 5])), [2, 7], Data((2, 3)), outputs=[KEPT, np.uint8]),
    moved("ONE_HOT", "f32 i32 i64 late", Given(I32([2, -1, 0])), 3, SCALAR, SCALAR, options="OneHot", axis=0),
    moved("FILL", "f32 i8 i32 i64 bool late", [2, 3], SCALAR),
    moved("MATRIX_DIAG", "f32 i8 i32", X),
    moved("MATRIX_SET_DIAG", "f32 i8 i32", X, Data((2, 3))),
    case("ZEROS_LIKE", "f32 i32 i64", X),
    case("RANGE", "f32 i32 i64", Data((), -4, -2), Data((), 5, 9), Data((), 1, 3)),
    case("SHAPE", "f32 i8", X, outputs=[I64], options="Shape", outType=4),
    case("RANK", "f32", X, outputs=[I32]),
    case("BROADCAST_ARGS", "i32", Given(I32([2, 1, 4])), [3, 1]),
]

CASES = [*ELEMENTWISE, *LAYERS, *REDUCTIONS, *MOVEMENT]


@pytest.mark.parametrize(
    ("case", "variant"),
    [
        pytest.param(each, variant, id=f"{each.name}-{variant}")
        for each in CASES
        for variant in each.variants.split()
    ],
)
def test_an_operator_agrees_with_litert(run, case, variant):
    data, inputs = generate(case, variant)
    # LiteRT's reference kernel for this one leaves out the window's last channel; its default does not.
    answers = run_litert(data, inputs, reference=case.name != "LOCAL_RESPONSE_NORMALIZATION")
    for actual, expected in zip(run(data, inputs), answers, strict=True):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(float), expected, rtol=0, atol=tolerance(variant, expected))


def tolerance(variant, expected):
    """LiteRT rounds a hybrid layer's input to 8 bits."""
    if expected.dtype.kind == "f":
        return (0.02 if variant == "hybrid" else 1e-5) * np.abs(expected).max(initial=0)
    return 1 if variant in QUANTIZED and expected.dtype in (np.uint8, np.int8, np.int16) else 0


def test_every_builtin_without_state_has_a_case():
    elsewhere = (control.__name__, recurrent.__name__)
    stateless = {name for name, convert in BUILTINS.items() if convert.__module__ not in elsewhere}
    assert stateless - {each.name for each in CASES} == {
        "DENSIFY",
        *spectra.CONVERTERS,
    }  # They are tested apart.
