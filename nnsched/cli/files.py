"""Reads inputs and labels, and writes outputs."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnsched.cli import terminal
from nnsched.cli.pictures import Normalization, read_picture
from nnsched.core.errors import BadDataError, Error, FileError, concerning, reason_for, require
from nnsched.graph.types import Array, Shape
from nnsched.runtime.io.tensors import Named, TensorInfo


@contextmanager
def _handling(path: Path, action: str = "read") -> Iterator[None]:
    """Decoders raise all manner of exceptions on a damaged file."""
    with concerning(path):
        try:
            yield
        except Error:
            raise
        except Exception as failure:
            raise FileError(f"cannot {action} it: {reason_for(failure)}") from failure


def read_inputs(
    paths: Sequence[Path],
    infos: Named[TensorInfo],
    open_shapes: Sequence[Shape],
    normalization: Normalization | None,
) -> list[Array]:
    """Archives supply the inputs that they name, and the other files the rest, in order.

    A picture keeps its own size where its input's open shape has None.
    """
    found: dict[int, Array] = {}
    others = [path for path in paths if path.suffix.lower() != ".npz"]
    for path in paths:
        if path not in others:
            with _handling(path):
                found |= _read_archive(path, infos)
    missing = [at for at in range(len(infos)) if at not in found]
    wanted = ", ".join(str(infos[at]) for at in missing) or "no other input"
    require(len(others) == len(missing), f"the model needs a file for {wanted}, but got {len(others)}")
    pictures = [path for path in others if path.suffix.lower() != ".npy"]
    require(pictures or not normalization, "--mean and --std are for pictures, and no input is one")
    for at, path in zip(missing, others, strict=True):
        with _handling(path):
            if path in pictures:
                info = replace(infos[at], type=infos[at].type.with_shape(open_shapes[at]))
                found[at] = read_picture(path, info, normalization)
            else:  # Mapped, so that a damaged header cannot ask for a vast allocation.
                found[at] = _fitted(np.array(np.lib.format.open_memmap(path, "r")), infos[at])
    return [found[at] for at in range(len(infos))]


def random_inputs(infos: Sequence[TensorInfo], seed: int = 0) -> list[Array]:
    rng = np.random.default_rng(seed)
    return [_random_input(info, rng) for info in infos]


def _random_input(info: TensorInfo, rng: np.random.Generator) -> Array:
    """Plain integers may be indices or sizes, so they stay zero."""
    require(info.type.is_static, f"input {info} has no known shape; give --shape, or a file")
    shape = info.type.extents
    if info.is_quantized:
        limits = np.iinfo(info.dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape), info.dtype)
    return np.asarray(rng.random(shape) if info.dtype.kind == "f" else np.zeros(shape), info.dtype)


def _read_archive(path: Path, infos: Named[TensorInfo]) -> dict[int, Array]:
    with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
        names = archive.files
        keys = {at: name for at, name in enumerate(infos.names) if name in names}
        keys = {0: names[0]} if len(names) == len(infos) == 1 else keys
        require(keys, f"it holds {names}, but the model's inputs are {list(infos.names)}")
        return {at: _fitted(archive[key], infos[at]) for at, key in keys.items()}


def _fitted(array: Array, info: TensorInfo) -> Array:
    """With the axes of extent 1 that the input has, and in its type if the meaning is beyond doubt."""
    if info.type.is_static and array.squeeze().shape == tuple(n for n in info.type.extents if n != 1):
        array = array.reshape(info.type.extents)
    elif info.shape and array.ndim == len(info.shape) - 1 and info.shape[0] in (1, None):
        array = array[None]
    if array.dtype == info.dtype:
        return array
    if array.dtype.kind == "f" and (info.is_quantized or info.dtype.kind == "f"):
        terminal.note(f"note: {'quantised' if info.is_quantized else 'cast'} {array.dtype} for input {info}")
        return info.quantize(array)
    if (
        array.dtype.kind in "iu"
        and info.dtype.kind in "iu"
        and np.array_equal(array.astype(info.dtype), array)
    ):
        return array.astype(info.dtype)
    raise BadDataError(f"it holds {array.dtype}, but input {info} takes {info.dtype}")


def read_labels(path: Path) -> list[str]:
    """One for each line, the first for class 0."""
    with _handling(path):
        try:
            text = path.read_text("utf-8-sig").rstrip()
        except UnicodeDecodeError:
            raise BadDataError("it is not UTF-8 text; save it in that encoding") from None
        require(text, "it has no labels")
        return [line.strip() for line in text.split("\n")]


def write_text(path: Path, text: str) -> None:
    with _handling(path, "write"):
        path.write_text(text, "utf-8")


def write_outputs(path: Path, outputs: Named[Array]) -> None:
    with _handling(path, "write"):
        single = path.suffix.lower() == ".npy" and len(outputs) == 1
        require(single or path.suffix.lower() == ".npz", "outputs go to a .npz file, or a lone one to a .npy")
        with path.open("wb") as file:
            if single:
                np.save(file, outputs[0])
                return
            with zipfile.ZipFile(file, "w") as archive:  # np.savez would take some names for its options.
                for name, array in dict(zip(outputs.names, outputs, strict=True)).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
