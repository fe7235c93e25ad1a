"""Lists what programs can rely on: public names, their signatures, and the command line's flags.

At a release, `python -m tests.releases.surface tests/releases/RELEASE` pins those, and writes a
compilation cache beside them.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import re
import sys
from pathlib import Path

import numpy as np
import typer

import nnsched
from nnsched.cli import _app
from nnsched.devices import CpuDevice, SimulatedDevice

MODULES = "nnsched", "nnsched.devices", "nnsched.testing", "nnsched.ndk"
_MADE_BY_NNSCHED = "Net", "Burst", "Binding", "Execution"
X = np.float32([[-3, 0, 2]])


def cached_model():
    b = nnsched.ModelBuilder("pinned")
    return b.build(y=b.mul(b.abs(b.add(b.input("x", (1, 3)), 1)), 2))


def parameters_of(function):
    """Each as its name, its kind and its default. A default without a stable repr only counts as present."""

    def default(value):
        if value is inspect.Parameter.empty:
            return None
        return repr(value) if isinstance(value, int | float | str | tuple | None) else "..."

    parameters = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, default(each.default)] for each in parameters if each.name != "self"]


def _is_public(name):
    protocols = r"__(a?enter|a?exit|await|getitem|len|iter|contains|array|dlpack|dlpack_device|add)__"
    return not name.startswith("_") or re.fullmatch(protocols, name)


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("nnsched")


def _members(name, class_):
    if issubclass(class_, enum.Enum):
        yield from ((f"{name}.{key}", repr(each.value)) for key, each in class_.__members__.items())
    fields = [each.name for each in dataclasses.fields(class_)] if dataclasses.is_dataclass(class_) else []
    for key in filter(
        _is_public, {*fields, *(key for base in class_.__mro__ if _is_ours(base) for key in vars(base))}
    ):
        member = getattr(class_, key, None)
        if not isinstance(member, enum.Enum):
            is_method = inspect.isroutine(member) and _is_ours(member)
            yield f"{name}.{key}", parameters_of(member) if is_method else None


def _exports():
    for module in map(importlib.import_module, MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            if module.__name__ == "nnsched.ndk":
                yield name, repr(int(value)) if isinstance(value, int) else None
            elif not inspect.isclass(value):
                yield name, parameters_of(value)
            else:
                made_by_users = not issubclass(value, enum.Enum) and key not in _MADE_BY_NNSCHED
                yield name, parameters_of(value.__init__) if made_by_users else None
                yield from _members(name, value)


def _objects():
    """What calls give back. Some of the classes have no public name, and some attributes no class."""
    with nnsched.Runtime([CpuDevice(1)]) as runtime:
        net, trace = runtime.compile_sync(model := cached_model()), nnsched.Trace()
        execution, buffers = net.start(X, trace=trace), net.allocate()
        result, statistics = execution.wait_sync(), runtime.statistics()
        objects = {
            "runtime": runtime,
            "net": net,
            "net.inputs": net.inputs,
            "plan": net.plan,
            "step": net.plan.steps[0],
            "support": runtime.supported_operations_sync(model)[0],
            "execution": execution,
            "pending output": execution.outputs[0],
            "result": result,
            "buffers": buffers,
            "statistics": statistics,
            "model statistics": statistics.models["pinned"],
            "device statistics": statistics.devices["cpu"],
            "trace": trace,
            "run record": trace.runs[0],
            "step record": trace.runs[0].steps[0],
        }
        for name, value in objects.items():
            yield from ((f"{name}: {key}", None) for key in dir(value) if not key.startswith("_"))
        options = inspect.signature(net.run).parameters["options"].annotation.__args__[0]
        yield from ((f"run option: {key}", None) for key in options.__annotations__)


def _flags():
    for name, command in typer.main.get_command(_app).commands.items():
        yield from ((f"nnsched {name} {flag}", None) for each in command.params for flag in each.opts)


def surface():
    return dict(sorted([*_exports(), *_objects(), *_flags()], key=lambda pair: pair[0]))


def imports_in(root):
    """The dotted paths that the docs and examples import or name."""
    paths = set()
    for file in (root / "README.md", *root.glob("docs/*.md"), *root.glob("examples/*.py")):
        text = file.read_text()
        paths.update(re.findall(r"\bnnsched(?:\.[A-Za-z_]\w*)+", text))
        for module, names in re.findall(r"from (nnsched[\w.]*) import ([\w, ]+)", text):
            paths.update(f"{module}.{name.strip()}" for name in names.split(","))
    return sorted(paths)


def pin(folder):
    folder.mkdir(parents=True, exist_ok=True)
    rows = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in surface().items())
    (folder / "surface.json").write_text(f"{{\n{rows}\n}}\n")
    (folder / "imports.txt").write_text("\n".join(imports_in(Path(nnsched.__file__).parents[1])) + "\n")
    with nnsched.Runtime([SimulatedDevice("aidl-1")]) as runtime:
        runtime.compile_sync(cached_model(), cache=folder / "cache")


if __name__ == "__main__":
    pin(Path(sys.argv[1]))
