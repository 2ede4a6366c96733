"""Runs a kernel's IR on the host, one thread after another in shuffled order."""

import ctypes
import functools
import re

import llvmlite.binding as llvm
import numpy as np

from framework.compiler.llvm.jit import compile_module
from framework.compiler.llvm.target import use_target

_REGISTERS = ("tid.x", "ntid.x", "ctaid.x", "ctaid.y")

# A thread that meets the barrier runs those that have not started, each of which does the same. So
# all have arrived before the first goes on. That serves kernels with one barrier.
_SCHEDULER = """
@entry = internal global ptr null
@arguments = internal global ptr null
@order = internal global ptr null
@started = internal global i32 0
@arrived = internal global i32 0

define internal void @run_remaining_threads() {
start:
  br label %test
test:
  %k = load i32, ptr @started
  %threads = load i32, ptr @ntid.x
  %more = icmp slt i32 %k, %threads
  br i1 %more, label %run, label %done
run:
  %next = add i32 %k, 1
  store i32 %next, ptr @started
  %order = load ptr, ptr @order
  %at = getelementptr i32, ptr %order, i32 %k
  %tid = load i32, ptr %at
  store i32 %tid, ptr @tid.x
  %entry = load ptr, ptr @entry
  %arguments = load ptr, ptr @arguments
  call void %entry(ptr %arguments)
  br label %test
done:
  ret void
}

define void @emulated.barrier0() {
  %own = load i32, ptr @tid.x
  %arrived = load i32, ptr @arrived
  %more = add i32 %arrived, 1
  store i32 %more, ptr @arrived
  call void @run_remaining_threads()
  store i32 %own, ptr @tid.x
  ret void
}

define i32 @run_grid(ptr %entry, ptr %arguments, ptr %blocks, i32 %count, i32 %width, ptr %order, i32 %threads) {
start:
  store ptr %entry, ptr @entry
  store ptr %arguments, ptr @arguments
  store ptr %order, ptr @order
  store i32 %threads, ptr @ntid.x
  br label %block
block:
  %k = phi i32 [0, %start], [%next, %passed]
  %at = getelementptr i32, ptr %blocks, i32 %k
  %number = load i32, ptr %at
  %x = urem i32 %number, %width
  %y = udiv i32 %number, %width
  store i32 %x, ptr @ctaid.x
  store i32 %y, ptr @ctaid.y
  store i32 0, ptr @started
  store i32 0, ptr @arrived
  call void @run_remaining_threads()
  %arrived = load i32, ptr @arrived
  %none = icmp eq i32 %arrived, 0
  %all = icmp eq i32 %arrived, %threads
  %sound = or i1 %none, %all
  br i1 %sound, label %passed, label %failed
passed:
  %next = add i32 %k, 1
  %more = icmp slt i32 %next, %count
  br i1 %more, label %block, label %done
done:
  ret i32 1
failed:
  ret i32 0
}
"""  # noqa: E501

_REGISTER = """
@{name} = internal global i32 0
define i32 @emulated.read.ptx.sreg.{name}() {{
  %value = load i32, ptr @{name}
  ret i32 %value
}}
"""


@functools.cache
def _scheduler():
    text = _SCHEDULER + "".join(_REGISTER.format(name=name) for name in _REGISTERS)
    with use_target("host"):
        module = compile_module(text)
    for name in re.findall(r"define \w+ @(emulated[\w.]+)", text):
        llvm.add_symbol(name, module.address(name))
    pointer, integer = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.PYFUNCTYPE(integer, *[pointer] * 3, integer, integer, pointer, integer)
    return module, signature(module.address("run_grid"))


class HostModule:
    """The kernels of one module, compiled for the host."""

    def __init__(self, text):
        _scheduler()
        self.parameter_counts = {}
        entries = []
        for name, parameters in re.findall(r"define ptx_kernel void @(\w+)\((.*?)\)", text):
            types = [parameter.split()[0] for parameter in parameters.split(", ")]
            self.parameter_counts[name] = len(types)
            loads = "".join(
                f"%p{k} = getelementptr i64, ptr %all, i32 {k}\n%a{k} = load {kind}, ptr %p{k}\n"
                for k, kind in enumerate(types)
            )
            entries.append(
                f"define void @enter_{name}(ptr %all) {{\n"
                f"{loads}call void @{name}({parameters})\nret void\n}}"
            )
        text = text.replace("ptx_kernel ", "").replace("llvm.nvvm.", "emulated.")
        # A GPU always rounds these once.
        text = text.replace("llvm.fmuladd.", "llvm.fma.")
        with use_target("host"):
            self._module = compile_module("\n".join([text, *entries]), quick=True)
        self._entries = {x: self._module.address(f"enter_{x}") for x in self.parameter_counts}

    def run(self, name, grid, threads, arguments, rng):
        width, height = (*grid, 1)[:2]
        blocks = rng.permutation(width * height).astype(np.int32)
        order = rng.permutation(threads).astype(np.int32)
        addresses = self._entries[name], arguments.ctypes.data, blocks.ctypes.data
        is_sound = _scheduler()[1](*addresses, len(blocks), width, order.ctypes.data, threads)
        assert is_sound, "only some threads of a block came to its barrier"
