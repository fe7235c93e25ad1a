import numpy as np
import pytest

from nnsched import Error, ModelBuilder
from nnsched.kernels.cpu import assembler
from nnsched.kernels.simd import target
from nnsched.ops.families.padding import Mirror
from nnsched.ops.reference import run_graph
from nnsched.testing import random_graph
from tests.kernels.guarded import check, random_values, run_guarded, table_of

LANES = target.current().lanes
WIDTHS = [1, LANES - 1, LANES, 2 * LANES + 1]
CODINGS = {"float32": {}, "int8": {"scale": 0.05, "zero_point": -3}}


@pytest.fixture(autouse=True)
def _share_even_small_work(monkeypatch):
    monkeypatch.setattr(assembler, "HANDOVER_CYCLES", 1)


def check_one(operation, *shapes, dtype="float32", values=None, **attrs):
    b = ModelBuilder()
    inputs = [b.input(f"x{at}", shape, dtype, **CODINGS.get(dtype, {})) for at, shape in enumerate(shapes)]
    results = getattr(b, operation)(*inputs, **attrs)
    return check(b.build(*(results if isinstance(results, tuple) else [results])), values, threads=3)


EXTREMES = np.array(
    [0, 1e-20, 1e-4, 0.2499, 0.25, 0.5, 1.5, 5, 17, 87, 88.5, 89, 104, 1e30, np.inf, np.nan], np.float32
)


@pytest.mark.parametrize(
    "operation",
    [
        "exp",
        "logistic",
        "tanh",
        "elu",
        "leaky_relu",
        "relu6",
        "abs",
        "neg",
        "sqrt",
        "rsqrt",
        "log",
        "sin",
        "cos",
        "floor",
        "ceil",
        "round",
        "square",
        "softplus",
        "erf",
    ],
)
def test_functions_keep_their_precision_over_the_whole_range(operation):
    x = np.concatenate([EXTREMES, -EXTREMES[1:], np.linspace(-30, 30, 2001, dtype=np.float32)])
    b = ModelBuilder()
    model = b.build(getattr(b, operation)(b.input("x", x.shape)))
    (actual,), (expected,) = run_guarded(table_of(model), [x]), run_graph(model.graph, [x])
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1.2e-7 if operation == "elu" else 1e-37)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu(approximate):
    check_one("gelu", (999,), values=[np.linspace(-12, 12, 999, dtype=np.float32)], approximate=approximate)


@pytest.mark.parametrize("dtype", ["float32", "int8", "int32"])
@pytest.mark.parametrize("operation", ["sub", "maximum", "less"])
def test_broadcasting(operation, dtype):
    for width in WIDTHS:
        for shapes in (((5, width), (5, width)), ((3, 1, width), (4, 1)), ((), (2, width))):
            check_one(operation, *shapes, dtype=dtype)
    check_one(operation, (2, 1, 3, 1, 2, 1, 5), (1, 3, 1, 2, 1, 4, 5), dtype=dtype)


def test_atan2():
    check_one("atan2", (5, 1), (LANES + 1,))


def test_nan_wins_a_maximum_from_either_side():
    check_one("maximum", (2,), (2,), values=[np.float32([np.nan, 1]), np.float32([1, np.nan])])


@pytest.mark.parametrize("zero_point", [0, 125])
def test_requantisation(zero_point):
    b = ModelBuilder()
    x = b.input("x", (256,), "int8", scale=0.5, zero_point=-3)
    check(
        b.build(b.quantize(x, dtype="uint8", scale=0.5, zero_point=zero_point)),
        [np.arange(-128, 128, dtype=np.int8)],
        units=0,
    )


def test_quantisation_rounds_halves_away_and_saturates():
    b = ModelBuilder()
    x = np.float32([-1e30, -2.5, -0.5, 0.49999997, 0.5, 1.5, 2.5, np.inf, np.nan])
    check(b.build(b.quantize(b.input("x", x.shape), dtype="int8", scale=1.0, zero_point=5)), [x], units=0)


MOVES = [
    ("transpose", {"perm": [3, 1, 0, 2]}),
    ("transpose", {"perm": [1, 0, 2, 3]}),
    ("reverse", {"axes": [1, 3]}),
    ("tile", {"multiples": [2, 1, 3, 2]}),
    ("slice", {"begin": [1, 0, 0, 0], "size": [1, -1, -1, -1]}),
    ("strided_slice", {"begin": [0, 3, 1, 0], "end": [2, 0, 6, 99], "strides": [1, -2, 2, 3]}),
    ("split", {"axis": 2, "num_splits": 3}),
    ("unpack", {"axis": 0}),
    ("space_to_depth", {"block_size": 2}),
    ("channel_shuffle", {"num_groups": 2, "axis": 2}),
    ("pad", {"paddings": [[1, 0], [0, 2], [3, 1], [2, 5]]}),
    ("pad_v2", {"paddings": [[0, 0], [1, 1], [0, 0], [0, 1]], "pad_value": 7}),
]


@pytest.mark.parametrize("dtype", ["float32", "int8", "int64"])
@pytest.mark.parametrize(("operation", "attrs"), MOVES)
def test_movement(operation, attrs, dtype):
    for width in (1, 3, 4 * LANES, 4 * LANES + 1):
        check_one(operation, (2, 4, 6, width), dtype=dtype, **attrs)


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize("mode", Mirror)
def test_mirror_pad(mode, dtype):
    for last in ([0, 0], [2, 1]):
        check_one("mirror_pad", (2, 4, 6, 3), dtype=dtype, mode=mode, paddings=[[0, 1], [3, 2], [1, 5], last])
    check_one("mirror_pad", (1, 3), dtype=dtype, mode=Mirror.SYMMETRIC, paddings=[[1, 1], [3, 0]])


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("operation", ["concatenation", "pack"])
def test_joins(operation, axis):
    b = ModelBuilder()
    x = b.input("x", (1, 3, 5))
    y, join = b.neg(x), getattr(b, operation)
    inner = join(y, x, y, np.ones((1, 3, 5), np.float32), axis=axis)
    check(b.build(join(inner, b.abs(inner), axis=axis), y, x, y))


def test_reshapes_and_contiguous_slices_move_nothing():
    b = ModelBuilder()
    first, second = b.split(b.reshape(b.input("x", (4, 64)), shape=[2, 128]), axis=0, num_splits=2)
    assert check(b.build(b.squeeze(b.add(first, second)))).arena_bytes == 0


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_gather_checks_its_indices(axis, index_type):
    b = ModelBuilder()
    model = b.build(b.gather(b.input("x", (5, 5, 5)), b.input("at", (2, 2), index_type), axis=axis))
    x = np.arange(125, dtype=np.float32).reshape(5, 5, 5)
    table = check(model, [x, np.array([[4, 0], [2, 2]], index_type)], threads=2)
    for wrong in (-1, 5):
        with pytest.raises(Error, match=r"operation 0 \(GATHER\).*out of range"):
            run_guarded(table, [x, np.array([[0, 0], [0, wrong]], index_type)])


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize("operation", ["average_pool_2d", "max_pool_2d"])
def test_pooling(operation, dtype):
    for width in WIDTHS:
        check_one(
            operation,
            (2, 7, 6, width),
            dtype=dtype,
            filter=(3, 2),
            stride=2,
            padding="same",
            activation="relu",
        )
        check_one(operation, (2, 7, 6, width), dtype=dtype, filter=(7, 6))


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize("operation", ["mean", "reduce_max"])
@pytest.mark.parametrize("axes", [[3], [1, 2], [0, 2], [0, 1, 2, 3], []])
def test_reductions(operation, axes, dtype):
    for width in WIDTHS:
        check_one(operation, (3, 9, 11, width), dtype=dtype, axes=axes)


def test_a_long_sum_keeps_its_precision():
    check_one("mean", (300_000, 2), values=[np.full((300_000, 2), 1.1, np.float32)], axes=[0])


@pytest.mark.parametrize("operation", ["softmax", "log_softmax", "l2_normalization"])
@pytest.mark.parametrize("axis", [0, -1])
def test_normalisation(operation, axis):
    for width in WIDTHS:
        check_one(operation, (3, 5, width), axis=axis)


def test_the_logarithm_of_a_near_certainty_is_not_zero():
    b = ModelBuilder()
    (actual,) = run_guarded(table_of(b.build(b.log_softmax(b.input("x", (2,))))), [np.float32([0, -20])])
    np.testing.assert_allclose(actual, [-np.exp(-20), -20], rtol=1e-5)


def test_instance_normalisation():
    check_one("instance_normalization", (2, 5, 6, 7), gamma=2.0, beta=-1.0)


@pytest.mark.parametrize("dtype", CODINGS)
@pytest.mark.parametrize("operation", ["resize_bilinear", "resize_nearest_neighbor"])
def test_resize(operation, dtype):
    for width, mode in zip(
        WIDTHS, ({}, {"align_corners": True}, {"half_pixel_centers": True}, {}), strict=True
    ):
        check_one(operation, (2, 5, 9, width), dtype=dtype, height=12, width=4, **mode)


@pytest.mark.parametrize(("adj_x", "adj_y"), [(False, False), (True, False), (False, True)])
def test_matrix_products(adj_x, adj_y):
    for rows, depth, columns in ((1, 1, 1), (9, 5, 3 * LANES + 1), (50, 700, 13 * LANES)):
        x, y = (rows, depth)[:: -1 if adj_x else 1], (depth, columns)[:: -1 if adj_y else 1]
        check_one("batch_matmul", (2, 1, *x), (3, *y), adj_x=adj_x, adj_y=adj_y)


def test_products_with_late_or_quantised_weights():
    check_one("fully_connected", (2, 3, 8), (5, 8), (5,), activation="relu")
    check_one("batch_matmul", (2, 3, 8), (2, 8, 5), dtype="int8", scale=1.0)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("plain", [False, True])
def test_lstm(time_major, plain):
    rng, b = np.random.default_rng(0), ModelBuilder()
    units, batch = LANES + 3, 5 if time_major else 2
    size = units if plain else 6
    shapes = {} if plain else {"projection": (size, units), "projection_bias": (size,)}
    for gate in ("input", "forget", "cell", "output")[0 if plain else 1 :]:
        shapes |= {
            f"input_to_{gate}": (units, 4),
            f"recurrent_to_{gate}": (units, size),
            f"{gate}_bias": (units,),
        }
        shapes |= {} if plain or gate == "cell" else {f"cell_to_{gate}": (units,)}
    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()}
    results = b.unidirectional_sequence_lstm(
        b.input("x", (2, 5, 4)),
        output_state=b.input("h", (batch, size)),
        cell_state=b.input("c", (batch, units)),
        time_major=time_major,
        cell_clip=0.0 if plain else 0.8,
        projection_clip=0.0 if plain else 0.7,
        outputs=3,
        **weights,
    )
    check(b.build(*results), threads=2)


@pytest.mark.parametrize("reset_after", [False, True])
@pytest.mark.parametrize(("batch", "units"), [(1, 3), (5, 33)])
def test_gru(batch, units, reset_after):
    b, rng = ModelBuilder(), np.random.default_rng(0)
    weights, bias = (random_values(rng, shape, "float32") / 4 for shape in ((3 * units, units), 3 * units))
    gates, state = b.input("gates", (4, batch, 3 * units)), b.input("state", (batch, units))
    check(b.build(*b.gru(gates, weights, bias, state, reset_after=reset_after)), threads=2)


def test_one_step_of_an_lstm():
    rng, b = np.random.default_rng(0), ModelBuilder()
    shapes = {"input_to_{}": (7, 4), "recurrent_to_{}": (7, 7), "{}_bias": (7,)}
    weights = {
        name.format(gate): rng.standard_normal(shape, np.float32)
        for gate in ("input", "forget", "cell", "output")
        for name, shape in shapes.items()
    }
    states = {name: b.input(name, (3, 7)) for name in ("output_state", "cell_state")}
    check(b.build(*b.lstm(b.input("x", (3, 4)), **states, **weights)))


@pytest.mark.parametrize("threshold", [0.0, 2.5, 99.0])
def test_detection(threshold):
    rng, b = np.random.default_rng(0), ModelBuilder()
    scales = {"scale_y": 10.0, "scale_x": 10.0, "scale_h": 5.0, "scale_w": 5.0}
    results = b.detection_postprocessing(
        b.input("scores", (2, 60, LANES + 2)),
        b.input("deltas", (2, 60, 4)),
        rng.uniform(0.2, 0.8, (60, 4)).astype(np.float32),
        max_detections=12,
        score_threshold=threshold,
        iou_threshold=0.3,
        **scales,
    )
    check(b.build(*results))


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs(seed):
    sample = random_graph(seed)
    check(sample.model, list(sample.inputs), threads=2, units=16)
