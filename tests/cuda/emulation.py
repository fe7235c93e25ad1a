"""Runs the GPU's kernels on the host, from the same source.

A kernel's code is emitted as a coroutine that pauses at each barrier and each exchange within a warp. Its
threads are those of numba's CUDA simulator if that is enabled, and otherwise turns of a much faster loop.
"""

import ctypes
import os
from functools import cache

from llvmlite import binding, ir
from numba import cuda

from nnsched.kernels.cuda.kernel import emit
from nnsched.kernels.simd import target
from nnsched.kernels.simd.compiler import machine_for
from nnsched.kernels.simd.value import F32, I1, I8, I32, I64
from tests.cuda import machine
from tests.cuda.machine import AT_BARRIER, DONE, IN_WARP, NEW, VOID

_BYTES = I8.as_pointer()
_STAND_INS = {
    "cvt.f32.f16": "from_half",
    "cvt.rn.f16.f32": "to_half",
    "cvt.rn.f16x2.f32": "to_halves",
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": "multiply_halves",
    "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32": "multiply_bytes",
    "__nv_fast_expf": "expf",
    "__nv_rsqrtf": "reciprocal_root",
    "__nv_umulhi": "high_product",
}
_RUNNER = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int32, ctypes.c_int32)


class _Token(ir.Type):
    null = "none"

    def _to_string(self):
        return "token"


_TOKEN = _Token()


class _Builder(ir.IRBuilder):
    """Puts the machine's functions in the place of what only a GPU has."""

    def begin(self):
        _, self.thread, self.grid_position, frame = self.function.args
        identity = self.invoke_named("llvm.coro.id", _TOKEN, I32(64), *[_BYTES(None)] * 3)
        self.handle = self.invoke_named("llvm.coro.begin", _BYTES, identity, frame)
        self.exit, self.shared, self.shared_bytes = self.append_basic_block(), {}, 0
        self.branch(body := self.append_basic_block())
        self.position_at_end(body)

    def end(self):
        self.pause(DONE)
        self.unreachable()
        self.position_at_end(self.exit)
        self.invoke_named("llvm.coro.end", VOID, self.handle, I1(0), _TOKEN(None))
        self.ret_void()

    def invoke_named(self, name, result, *arguments):
        signature = ir.FunctionType(result, [each.type for each in arguments])
        return super().call(
            self.module.globals.get(name) or ir.Function(self.module, signature, name), arguments
        )

    def pause(self, state):
        self.invoke_named("note", VOID, self.thread, I32(state))
        outcome = self.invoke_named("llvm.coro.suspend", I8, _TOKEN(None), I1(0))
        self.switch(outcome, self.exit).add_case(I8(0), onward := self.append_basic_block())
        self.position_at_end(onward)

    def exchange(self, words, result, gather):
        for register, word in enumerate(words):
            self.invoke_named("offer", VOID, self.thread, I32(register), word)
        self.pause(IN_WARP)
        values, packed = gather(), result(ir.Undefined)
        self.pause(IN_WARP)
        for at, value in enumerate(values):
            packed = self.insert_value(packed, value, at)
        return packed

    def call(self, function, arguments, **options):
        name = function.asm.split()[0] if isinstance(function, ir.InlineAsm) else function.name
        name, result = _STAND_INS.get(name, name.removeprefix("__nv_")), function.function_type.return_type

        def shuffled():
            assert [arguments[at].constant for at in (0, 1, 4)] == [-1, 3, 31], "only whole butterflies"
            return [self.invoke_named("offered", I32, self.xor(self.thread, arguments[3]), I32(0))]

        def multiplied():
            sums = enumerate(arguments[6:])
            return [self.invoke_named(name, each.type, self.thread, I32(at), each) for at, each in sums]

        match name:
            case "llvm.nvvm.read.ptx.sreg.tid.x":
                return self.thread
            case "llvm.nvvm.read.ptx.sreg.ctaid.x":
                return self.grid_position
            case "llvm.nvvm.barrier0":
                self.pause(AT_BARRIER)
                return I32(0)
            case "llvm.nvvm.shfl.sync.i32":
                return self.exchange(arguments[2:3], result, shuffled)
            case "multiply_halves" | "multiply_bytes":
                return self.exchange(arguments[:6], result, multiplied)
        return self.invoke_named(name, result, *arguments)

    def checked(self, pointer, size):
        if not pointer.type.addrspace:
            return pointer
        check = "in_heap" if pointer.type.addrspace == 1 else "in_shared"
        return self.inttoptr(
            self.invoke_named(check, I64, self.ptrtoint(pointer, I64), I64(size)), pointer.type
        )

    def load(self, pointer, align=None):
        return super().load(self.checked(pointer, align), align=align)

    def store(self, value, pointer, align=None):
        return super().store(value, self.checked(pointer, align), align)

    def bitcast(self, value, type_):
        if not isinstance(value, ir.GlobalVariable):
            return super().bitcast(value, type_)
        if value.name not in self.shared:
            self.shared[value.name] = machine.SHARED.ctypes.data + self.shared_bytes
            self.shared_bytes += 4 * value.value_type.count
        return self.inttoptr(I64(self.shared[value.name]), type_)


def _loaded(text):
    host, module = machine_for(target.current()), binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = host.triple, str(host.target_data)
    module.verify()
    passes = binding.create_pass_builder(host, binding.create_pipeline_tuning_options(speed_level=1))
    passes.getModulePassManager().run(module, passes)
    quick = binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=0, jit=True
    )
    engine = binding.create_mcjit_compiler(module, quick)
    engine.finalize_object()
    return engine


@cache
def _machine():
    module = machine.module()
    engine = _loaded(str(module))
    for function in module.functions:
        if not function.is_declaration:
            binding.add_symbol(function.name, engine.get_function_address(function.name))
    return engine, *(_RUNNER(engine.get_function_address(name)) for name in ("advance", "run_grid"))


@cache
def _compiled(kernel):
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(VOID, [I64.as_pointer(), I32, I32, _BYTES]), "start")
    set.add(function.attributes, "presplitcoroutine")  # llvmlite does not know it.
    builder = _Builder(function.append_basic_block())
    builder.begin()
    types = [{"I": I32, "f": F32, "Q": I64}[letter].as_pointer() for letter in kernel.formats]
    words = (builder.bitcast(builder.gep(function.args[0], [I32(at)]), each) for at, each in enumerate(types))
    emit(kernel, builder, list(map(builder.load, words)))
    builder.end()
    assert builder.shared_bytes <= machine.SHARED_BYTES
    engine = _loaded(str(module))
    return engine, engine.get_function_address("start"), builder.shared_bytes


def _simulate(advance, start, arguments, blocks, threads):
    def each_thread():
        thread, block = cuda.threadIdx.x, cuda.blockIdx.x
        machine.STATES[thread] = NEW
        advance(start, arguments, block, thread)
        while machine.STATES[thread] != DONE:
            cuda.syncthreads()
            advance(start, arguments, block, thread)

    cuda.jit(each_thread)[blocks, threads]()


def run(kernel, blocks, arguments):
    """Gives what the kernel did wrong, if anything. `arguments` has a word for each parameter."""
    (_, advance, run_grid), (_, start, shared_bytes) = _machine(), _compiled(kernel)
    machine.FAULT[0], machine.SHARED_SIZE[0] = 0, shared_bytes
    if os.environ.get("NUMBA_ENABLE_CUDASIM") == "1":
        _simulate(advance, start, arguments.ctypes.data, blocks, kernel.threads)
    else:
        run_grid(start, arguments.ctypes.data, blocks, kernel.threads)
    return machine.FAULTS.get(int(machine.FAULT[0]))
