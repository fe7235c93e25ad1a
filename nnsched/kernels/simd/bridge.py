"""Teaches numba about vectors and staged functions, and has it turn a kernel into LLVM code."""

from collections.abc import Callable
from functools import lru_cache
from types import CellType, FunctionType
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import compiler, registry

from nnsched.kernels.simd.records import is_record
from nnsched.kernels.simd.staging import emitting, staged, subroutine
from nnsched.kernels.simd.value import F32, I1, I64, Value


class Register(types.Type):  # type: ignore[misc]
    """Any LLVM value that numba has no name for."""

    def __init__(self, llvm_type: ir.Type) -> None:
        self.llvm_type = llvm_type
        super().__init__(f"Register({llvm_type})")


extending.register_model(Register)(
    lambda manager, type_: extending.models.PrimitiveModel(manager, type_, type_.llvm_type)
)


def _unpack(builder: ir.IRBuilder, type_: Any, value: ir.Value) -> Any:
    if not isinstance(type_, types.BaseTuple):
        return Value(value)
    items = [_unpack(builder, item, builder.extract_value(value, at)) for at, item in enumerate(type_)]
    return type_.instance_class(*items) if isinstance(type_, types.BaseNamedTuple) else tuple(items)


def _type_of(result: Any) -> Any:
    if isinstance(result, Value):
        scalars = {I64: types.int64, F32: types.float32, I1: types.boolean}
        return scalars.get(result.ir.type) or Register(result.ir.type)
    return types.none if result is None else types.BaseTuple.from_types([_type_of(item) for item in result])


def _pack(context: Any, builder: ir.IRBuilder, type_: Any, result: Any) -> ir.Value:
    if result is None or isinstance(result, Value):
        return context.get_dummy_value() if result is None else result.ir
    items = [_pack(context, builder, *pair) for pair in zip(type_, result, strict=True)]
    return context.make_tuple(builder, type_, items)


def _intrinsic(function: Callable[..., Any]) -> Any:
    def trace(builder: ir.IRBuilder, arguments: Any, packed: ir.Value) -> Any:
        with emitting(builder):
            return function(*_unpack(builder, arguments, packed))

    @lru_cache
    def result_type(arguments: Any) -> Any:
        """Found by a rehearsal in a module that is thrown away."""
        packed = registry.cpu_target.target_context.get_value_type(arguments)
        rehearsal = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [packed]), "rehearsal")
        return _type_of(trace(ir.IRBuilder(rehearsal.append_basic_block()), arguments, rehearsal.args[0]))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return _pack(context, builder, signature.return_type, trace(builder, signature.args[0], values[0]))

    def typer(_: Any, *given: Any) -> Any:
        arguments = types.StarArgTuple.from_types([types.unliteral(each) for each in given])
        return result_type(arguments)(arguments), emit

    return extending.intrinsic(typer)


class _Translation:
    """One kernel's functions. numba stops short of machine code, which would suit only this processor."""

    def __init__(self) -> None:
        self.modules: list[str] = []
        self._converted: dict[Any, Any] = {}

    def compile(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model = "numpy"
        typing, context = registry.cpu_target.typing_context, registry.cpu_target.target_context
        library = context.codegen().create_library(function.__name__)
        library.add_ir_module = lambda module: self.modules.append(str(module))
        library.add_linking_library = lambda other: self.modules.append(other.get_llvm_str())
        return compiler.compile_extra(
            typing, context, self._for_numba(function), arguments, None, flags, {}, library
        )

    def _for_numba(self, function: Any) -> FunctionType:
        """A copy of the function in which numba's own objects stand for the marked ones that it names."""

        def convert(value: Any) -> Any:
            if not isinstance(value, staged | subroutine):
                return value
            if value not in self._converted:
                self._converted[value] = (_intrinsic if isinstance(value, staged) else self._call)(
                    value.function
                )
            return self._converted[value]

        scope = function.__globals__
        named = {name: convert(scope[name]) for name in function.__code__.co_names if name in scope}
        cells = tuple(CellType(convert(cell.cell_contents)) for cell in function.__closure__ or ())
        return FunctionType(function.__code__, {**scope, **named}, function.__name__, None, cells)

    def _call(self, function: Callable[..., Any]) -> Any:
        """LLVM inlines the function later. numba could, but its time grows with the square of the result."""
        compiled = lru_cache(lambda arguments: self.compile(function, tuple(arguments)))

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
            types_, result = signature.args[0], compiled(signature.args[0])
            callee = context.declare_function(builder.module, result.fndesc)
            given = [builder.extract_value(values[0], at) for at in range(len(types_))]
            return context.call_conv.call_function(builder, callee, signature.return_type, types_, given)[1]

        def typer(_: Any, *given: Any) -> Any:
            arguments = types.StarArgTuple.from_types([types.unliteral(each) for each in given])
            return compiled(arguments).signature.return_type(arguments), emit

        return extending.intrinsic(typer)


def _record_type(record: Any) -> Any:
    fields = [
        _record_type(annotation)
        if is_record(annotation)
        else types.float32
        if annotation is float
        else types.int64
        for annotation in record.__annotations__.values()
    ]
    return (
        types.NamedTuple(fields, record)
        if len(set(fields)) > 1
        else types.BaseTuple.from_types(fields, record)
    )


def translate(function: Callable[..., Any], record: type) -> tuple[list[str], str, bool]:
    """The LLVM modules for `function(record)`, its name in there, and whether it returns a number."""
    translation = _Translation()
    result = translation.compile(function, (_record_type(record),))
    returns = result.signature.return_type != types.none
    return list(dict.fromkeys(translation.modules)), result.fndesc.mangled_name, returns
