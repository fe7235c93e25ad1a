"""A simulated device's profile: a TOML file that says what the device takes and what that costs."""

import difflib
import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainValidator,
    StrictFloat,
    StrictInt,
    ValidationError,
    model_validator,
)

from nnsched.core.errors import BadDataError, FileError, concerning, require
from nnsched.core.levels import Feature, FeatureLevel
from nnsched.devices.capabilities import DEFAULT_CAPABILITIES, Capability
from nnsched.devices.cost.work import NOMINAL_MULTIPLY_ADDS_PER_SECOND, nominal_rates
from nnsched.devices.interface import Costs, Performance
from nnsched.devices.simulated.faults import TRIGGERS, Faults, When
from nnsched.graph.types import Kind
from nnsched.memory.preference import MemoryPreference
from nnsched.ops.registry import signatures

_FORMAT_VERSION = 1
_STOCK = Path(__file__).with_name("profiles")
_WORKLOADS = ("default", "relaxed", "if", "while", *(kind.label for kind in Kind))
_IN_TOMLS_TERMS = {
    "missing": "it is missing",
    "dict_type": "it must be a table",
    "model_type": "it must be a table",
    "frozen_set_type": "it must be a list",
    "string_type": "it must be text, in quotes",
    "float_type": "it must be a number, without quotes",
    "int_type": "it must be a whole number, without quotes",
}
"""By the type of pydantic's error, whose own message speaks of Python's classes."""


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]!r}?" if close else ""


def _operation(name: str) -> str:
    kind = name.upper()
    require(kind in signatures(), f"there is no operation called {name!r}{_suggestion(kind, signatures())}")
    return kind


def _check_keys(table: object, known: Iterable[str]) -> None:
    for key in table if isinstance(table, dict) else ():
        require(key in known, f"unknown key {key!r}{_suggestion(key, known)}")


def _faults(table: Any) -> Faults:
    require(isinstance(table, dict), "it must be a table")
    _check_keys(table, [each.name for each in fields(Faults)])
    schedules = {}
    for name in TRIGGERS:
        if isinstance(when := table.get(name), dict):
            with concerning(name):
                _check_keys(when, [each.name for each in fields(When)])
                schedules[name] = When(**when)
    return Faults(**table | schedules)


def _capabilities(table: Any) -> Capability:
    require(isinstance(table, dict), "it must be a table")
    known = {str(each.name).lower(): each for each in Capability}
    _check_keys(table, known)
    found = DEFAULT_CAPABILITIES
    for name, has in table.items():
        require(isinstance(has, bool), f"{name} must be true or false, not {has!r}")
        found = found | known[name] if has else found & ~known[name]
    return found


_Positive = Annotated[StrictFloat, Field(gt=0, allow_inf_nan=False)]
_Operations = frozenset[Annotated[str, AfterValidator(_operation)]]


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _has_known_keys(cls, table: object) -> object:
        _check_keys(table, cls.model_fields)
        return table


class _Figures(_Table):
    time: _Positive = 1.0
    power: _Positive = 1.0


class _Memory(_Table):
    alignment: StrictInt = Field(64, le=2**30)
    padding: StrictInt = Field(64, le=2**30)


class Profile(_Table):
    format_version: int = _FORMAT_VERSION
    name: str = Field(min_length=1)
    description: str = ""
    type: Literal["unknown", "other", "cpu", "gpu", "accelerator"] = "accelerator"
    version: str = "1"
    feature_level: FeatureLevel
    operations: _Operations | None = None
    """None for all that the feature level has."""
    except_operations: _Operations = frozenset()
    capabilities: Annotated[Capability, PlainValidator(_capabilities)] = DEFAULT_CAPABILITIES
    compile_seconds: StrictFloat = Field(0.0, ge=0, le=3600)
    launch_seconds: StrictFloat = Field(0.0, ge=0, le=3600)
    transfer_bytes_per_second: StrictFloat = Field(float("inf"), gt=0)
    cpu_multiply_adds_per_second: StrictFloat = Field(NOMINAL_MULTIPLY_ADDS_PER_SECOND, gt=0)
    """The speed of the CPU to which `performance` is relative."""
    performance: Mapping[str, _Figures] = {}
    memory: _Memory | None = None
    faults: Annotated[Faults, PlainValidator(_faults)] = Faults()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        with concerning("performance"):
            _check_keys(self.performance, _WORKLOADS)
        with concerning("memory"):
            speaks = self.preference is None or Feature.MEMORY_PREFERENCE.exists_at(self.feature_level)
            require(speaks, "only a device of feature level 31 or more reports its own preference")
        return self

    @property
    def preference(self) -> MemoryPreference | None:
        return None if self.memory is None else MemoryPreference(self.memory.alignment, self.memory.padding)

    @property
    def costs(self) -> Costs:
        def figures(*workloads: str) -> Performance:
            listed = (self.performance[key] for key in (*workloads, "default") if key in self.performance)
            return Performance(**next(listed, _Figures()).model_dump())

        return Costs(
            by_kind={kind: figures(kind.label) for kind in Kind},
            relaxed=figures("relaxed", "float32"),
            branch=figures("if"),
            loop=figures("while"),
            launch_seconds=self.launch_seconds,
            transfer_seconds_per_byte=1 / self.transfer_bytes_per_second,
            rates=nominal_rates(self.cpu_multiply_adds_per_second),
        )


def stock_profiles() -> list[str]:
    """Their names: the generations, oldest first, and then Arm NN's backends."""
    names = (path.stem for path in _STOCK.glob("*.toml"))
    return sorted(names, key=lambda name: (not name.startswith("hidl"), name))


def load_profile(source: str | os.PathLike[str]) -> Profile:
    """`source` is a stock profile's name, or a path. A profile without a name takes its file's."""
    require(isinstance(source, str | os.PathLike), f"a profile is a name or a path, not {source!r}")
    path = _STOCK / f"{source}.toml" if source in stock_profiles() else Path(source)
    with concerning(path):
        try:
            table = tomllib.loads(path.read_text("utf-8-sig"))
            _check_format(table.get("format_version", _FORMAT_VERSION))
            return Profile.model_validate({"name": path.stem, **table})
        except OSError as failure:
            stock = ", ".join(stock_profiles())
            raise FileError(f"cannot read it ({failure.strerror}); the stock profiles are {stock}") from None
        except ValidationError as failure:
            raise BadDataError("; ".join(map(_describe, failure.errors()))) from None
        except UnicodeDecodeError:
            raise BadDataError("it is not UTF-8 text; save it in that encoding") from None
        except BadDataError:
            raise
        except ValueError as failure:
            raise BadDataError(f"it is not valid TOML: {failure}") from None


def _check_format(version: object) -> None:
    """It comes before all else, since a newer format's keys would pass for misspelt ones."""
    require(type(version) is int, f"format_version must be a whole number, not {version!r}")
    known = version == _FORMAT_VERSION
    require(known, f"format_version is {version}, and this release of nnsched reads {_FORMAT_VERSION}")


def _describe(fault: Mapping[str, Any]) -> str:
    place = ".".join(part for part in fault["loc"] if isinstance(part, str))
    message = _IN_TOMLS_TERMS.get(fault["type"]) or str(fault["msg"]).removeprefix("Value error, ")
    return f"{place}: {message}" if place else message
