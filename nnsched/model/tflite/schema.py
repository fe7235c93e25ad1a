"""The parts of the .tflite schema that nnsched reads: its enumerations, and the operators' options."""

import importlib.util
import runpy
from collections.abc import Mapping
from functools import cache
from pathlib import Path

IDENTIFIER = b"TFL3"
VERSION = 3

OPTIONS = {
    "AddOptions": "activation:b _",
    "ArgMaxOptions": "_",
    "ArgMinOptions": "_",
    "BatchMatMulOptions": "adj_x:? adj_y:? _",
    "BidirectionalSequenceLSTMOptions": (
        "activation:b cell_clip:f projection_clip:f merge_outputs:? time_major:?=1 _"
    ),
    "BidirectionalSequenceRNNOptions": "time_major:? activation:b merge_outputs:? _",
    "CallOnceOptions": "init_subgraph:i",
    "CastOptions": "_ _",
    "ConcatenationOptions": "axis:i activation:b",
    "Conv2DOptions": "padding:b stride_w:i stride_h:i activation:b dilation_w:i=1 dilation_h:i=1 _",
    "CumsumOptions": "exclusive:? reverse:?",
    "DepthToSpaceOptions": "block_size:i",
    "DepthwiseConv2DOptions": (
        "padding:b stride_w:i stride_h:i depth_multiplier:i activation:b dilation_w:i=1 dilation_h:i=1"
    ),
    "DivOptions": "activation:b",
    "FullyConnectedOptions": "activation:b weights_format:b keep_dims:? _ _",
    "GatherOptions": "axis:i batch_dims:i",
    "GeluOptions": "approximate:?",
    "IfOptions": "then_subgraph:i else_subgraph:i",
    "L2NormOptions": "activation:b",
    "LSHProjectionOptions": "projection:b",
    "LSTMOptions": "activation:b cell_clip:f projection_clip:f kernel_type:b _",
    "LeakyReluOptions": "alpha:f",
    "LocalResponseNormalizationOptions": "radius:i bias:f alpha:f beta:f",
    "MirrorPadOptions": "mode:b",
    "MulOptions": "activation:b",
    "OneHotOptions": "axis:i",
    "PackOptions": "_ axis:i",
    "Pool2DOptions": "padding:b stride_w:i stride_h:i filter_w:i filter_h:i activation:b",
    "RNNOptions": "activation:b _",
    "ReducerOptions": "keep_dims:?",
    "ReshapeOptions": "shape:ints",
    "ResizeBilinearOptions": "_ _ align_corners:? half_pixel_centers:?",
    "ResizeNearestNeighborOptions": "align_corners:? half_pixel_centers:?",
    "ReverseSequenceOptions": "seq_dim:i batch_dim:i",
    "SVDFOptions": "rank:i activation:b _",
    "SequenceRNNOptions": "time_major:? activation:b _",
    "ShapeOptions": "_",
    "SoftmaxOptions": "beta:f",
    "SpaceToDepthOptions": "block_size:i",
    "SparseToDenseOptions": "_",
    "SplitOptions": "num_splits:i",
    "SplitVOptions": "_",
    "SqueezeOptions": "axes:ints",
    "StableHLOCompositeOptions": "_ decomposition_subgraph:i _ _ _",
    "StridedSliceOptions": (
        "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:?"
    ),
    "SubOptions": "activation:b _",
    "TransposeConvOptions": "padding:b stride_w:i stride_h:i activation:b _",
    "UnidirectionalSequenceLSTMOptions": (
        "activation:b cell_clip:f projection_clip:f time_major:? _ diagonal:?"
    ),
    "UniqueOptions": "_",
    "UnpackOptions": "_ axis:i",
    "VarHandleOptions": "container:text shared_name:text",
    "WhileOptions": "cond_subgraph:i body_subgraph:i",
}
"""Each table's fields by slot, as `name:type=default`. An operator that sets any further field is refused.

Where an operation has an attribute of the same meaning, the field goes by the attribute's name. A `_` marks
one that is safe to ignore: it repeats what the tensors tell, or picks among ways to round or to check.
"""
REFUSED_OPTIONS = {("FullyConnectedOptions", 5): "FullyConnectedOptions.quant_spec"}
"""The names of further fields, for messages."""


@cache
def enumeration(name: str) -> Mapping[int, str]:
    """The names of one of the schema's enumerations, by value."""
    # Importing any module of the `tflite` package imports all 188, which takes longer than most models.
    package = importlib.util.find_spec("tflite")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("nnsched needs the tflite package", name="tflite")
    members = vars(runpy.run_path(str(Path(package.origin).with_name(f"{name}.py")))[name])
    return {value: member for member, value in members.items() if not member.startswith("_")}
