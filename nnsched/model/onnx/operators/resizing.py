"""Resizing, by NNAPI's operations where they sample the same positions, and warping."""

from dataclasses import dataclass
from typing import Any

from nnsched.core.errors import BadDataError, require
from nnsched.graph.types import Kind
from nnsched.model.onnx.operator import Converter, Operator, widening
from nnsched.model.optimize.extents import shape_of
from nnsched.model.optimize.movement import cast, extent, inverse, moved_axis, picked, transposed
from nnsched.model.optimize.values import Value
from nnsched.ops.families.resampling import Filter, Grid
from nnsched.ops.families.warping import Beyond, Blend
from nnsched.ops.numeric import INTEGERS, normalized_axis


@dataclass(frozen=True, slots=True)
class _Target:
    """What becomes of one axis. Both are scalars."""

    size: Value
    scale: Value | None = None

    def whole_scale(self, source: Value, axis: int) -> int | None:
        dim, scale = source.dims[axis], self.scale and self.scale.number
        if not self.scale and isinstance(dim, int) and dim and self.size.number:
            scale = self.size.number / dim
        return int(scale) if scale and scale % 1 == 0 else None


def _targets(op: Operator, x: Value) -> dict[int, _Target]:
    axes = [normalized_axis(axis, x.rank) for axis in op["axes"] or range(x.rank)]
    given = [op.argument("sizes"), op.argument("scales", Kind.FLOAT32)]
    sizes, scales = (each if each and each.type.shape != (0,) else None for each in given)
    amounts = sizes or scales
    if not amounts or amounts.type.shape not in ((len(axes),), (None,)):
        raise BadDataError(f"it needs sizes or scales for {len(axes)} axes")
    entries = {axis: picked(amounts, 0, at) for at, axis in enumerate(axes)}
    old = {axis: cast(extent(x, axis), Kind.FLOAT32) for axis in axes}
    policy = op["keep_aspect_ratio_policy"] and op.choice(
        "keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"
    )
    if not sizes:
        return {axis: _Target(cast(old[axis] * scale, Kind.INT64), scale) for axis, scale in entries.items()}
    if policy in (None, "stretch"):
        return {axis: _Target(size) for axis, size in entries.items()}
    scale, *others = (cast(size, Kind.FLOAT32) / old[axis] for axis, size in entries.items())
    for other in others:
        scale = scale.apply("MINIMUM" if policy == "not_larger" else "MAXIMUM", other)
    return {axis: _Target(cast(old[axis] * scale + 0.5, Kind.INT64), scale) for axis in axes}


def _modes(op: Operator) -> tuple[Filter, Grid]:
    """Before opset 11 there was one grid, and no choice of rounding."""
    mode = op.choice("mode", "nearest", "linear", "cubic")
    rounding, grid = op["nearest_mode"] or "floor", op["coordinate_transformation_mode"] or "asymmetric"
    names = (rounding if mode == "nearest" else mode).upper(), grid.upper()
    require(
        names[0] in Filter.__members__ and names[1] in Grid.__members__,
        f"there is no mode {rounding!r} with {grid!r}",
    )
    return Filter[names[0]], Grid[names[1]]


def _resize(op: Operator) -> Value:
    x, (filter_, grid) = op.input(), _modes(op)
    targets, region = _targets(op, x), op.optional(1) if grid is Grid.TF_CROP_AND_RESIZE else None
    options = {
        "antialias": bool(op["antialias"]),
        "exclude_outside": bool(op["exclude_outside"]),
        "cubic_a": op["cubic_coeff_a"],
        "outside_value": op["extrapolation_value"],
    }
    shifts = region or grid is Grid.TF_HALF_PIXEL_FOR_NN
    changed = {axis: each for axis, each in targets.items() if shifts or not _is_kept(x, axis, each)}
    exact = cast(x, Kind.FLOAT32) if x.kind in (Kind.INT8, Kind.UINT8) else x
    is_uniform = all(_filter_for(op, filter_, each) == filter_ for each in changed.values())
    if is_uniform and not options["antialias"] and (result := _as_image(exact, changed, filter_, grid)):
        return cast(result, x.kind)
    real = x if filter_ < Filter.LINEAR or x.kind.is_float else cast(x, Kind.FLOAT32)
    if filter_ >= Filter.LINEAR and x.kind is Kind.FLOAT16:
        real = cast(x, Kind.FLOAT32)
    for at, (axis, target) in enumerate(targets.items()):
        # Plain linear blends of integers are cut towards zero, as in ONNX Runtime. The others are rounded.
        rounds = (filter_ is Filter.CUBIC or options["antialias"]) and x.kind in INTEGERS
        if region:
            options |= {"start": picked(region, 0, at), "end": picked(region, 0, at + len(targets))}
        if axis in changed:
            real = real.apply(
                "RESAMPLE",
                to=x.kind if rounds and axis == list(changed)[-1] else real.kind,
                axis=axis,
                size=target.size,
                scale=target.scale,
                filter=_filter_for(op, filter_, target),
                grid=grid,
                **options,
            )
    return cast(real, x.kind)


def _filter_for(op: Operator, filter_: Filter, target: _Target) -> Filter | Value:
    """Opset 10 does not say which element is nearest. ONNX Runtime rounds up along an axis that shrinks."""
    if op.version != 10 or filter_ is not Filter.FLOOR or not target.scale:
        return filter_
    chosen = target.scale.test("LESS", 1).select(op.builder.constant(Filter.CEIL), Filter.FLOOR)
    return chosen if chosen.number is None else Filter(int(chosen.number))


def _is_kept(x: Value, axis: int, target: _Target) -> bool:
    return target.scale.number == 1 if target.scale else target.size.items == (x.dims[axis],)


def _as_image(x: Value, targets: dict[int, _Target], filter_: Filter, grid: Grid) -> Value | None:
    """NNAPI derives the step from the two extents, so a scale must be whole to give the same."""
    order = (0, 2, 3, 1) if targets.keys() <= {2, 3} else (0, 1, 2, 3)
    if x.rank != 4 or not targets or not targets.keys() <= set(order[1:3]) or not x.kind.is_float:
        return None
    sides = {
        side: (axis, targets.get(axis) or _Target(extent(x, axis), x.like(1)))
        for side, axis in zip(("height", "width"), order[1:3], strict=True)
    }
    scales = [target.whole_scale(x, axis) for axis, target in sides.values()]
    attrs: dict[str, Any]
    if all(scales) and not x.type.is_static:
        attrs = {f"{side}_scale": float(scale or 1) for side, scale in zip(sides, scales, strict=True)}
    elif all(whole or not target.scale for whole, (_, target) in zip(scales, sides.values(), strict=True)):
        attrs = {side: target.size for side, (_, target) in sides.items()}
    else:
        return None
    beyond_one = all(scales) or all((target.size.number or 0) > 1 for _, target in sides.values())
    centred = grid in (Grid.HALF_PIXEL, Grid.HALF_PIXEL_SYMMETRIC) or (
        grid is Grid.PYTORCH_HALF_PIXEL and beyond_one
    )
    floors = (filter_, grid) == (Filter.FLOOR, Grid.ASYMMETRIC)
    if filter_ is Filter.LINEAR and (centred or grid in (Grid.ASYMMETRIC, Grid.ALIGN_CORNERS)):
        kind, attrs = (
            "RESIZE_BILINEAR",
            {**attrs, "half_pixel_centers": centred, "align_corners": grid is Grid.ALIGN_CORNERS},
        )
    elif all(scales) and (floors or (centred and filter_ <= Filter.ROUND_PREFER_CEIL)):
        # Each pixel is repeated. Sampling at centres avoids the ties that float32 could round the wrong way.
        kind, attrs = (
            "RESIZE_NEAREST_NEIGHBOR",
            {**attrs, "half_pixel_centers": any(each and each & (each - 1) for each in scales)},
        )
    else:
        return None
    return transposed(transposed(x, order).apply(kind, **attrs), inverse(order))


def _grid_sample(op: Operator) -> Value:
    blend = op.choice("mode", "nearest", "linear", "bilinear", "cubic", "bicubic").removeprefix("bi")
    beyond = op.choice("padding_mode", "zeros", "border", "reflection")
    modes = {
        "blend": Blend[blend.upper()],
        "beyond": Beyond[beyond.upper()],
        "align_corners": bool(op["align_corners"]),
    }
    image, grid = moved_axis(op.input(), 1, -1), op.input(1)
    type_ = image.type.with_shape(shape_of((*grid.dims[:-1], image.dims[-1])))
    return moved_axis(
        op.builder.apply_many("GRID_SAMPLE", [image, cast(grid, image.kind)], [type_], **modes)[0], -1, 1
    )


CONVERTERS: dict[str, Converter] = {
    "Resize": _resize,
    "Upsample": _resize,
    "GridSample": widening(_grid_sample),
}
