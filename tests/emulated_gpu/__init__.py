"""Two GPUs that run on the host, behind the few names of CuPy and cuBLAS that primgrad uses.

All of primgrad's own code runs as it would on hardware, and each kernel from the very IR that
became its PTX. What a real device would only sometimes punish is made to show:

- blocks, the threads of a block, and the branches of a graph run in shuffled order;
- work waits in a queue until something synchronises;
- new and freed memory holds NaN, and a write just outside a block is reported;
- a capture refuses what CUDA's does.
"""

from contextlib import contextmanager
from unittest import mock

from framework.compiler.cuda import code_cache
from framework.core import cuda_driver
from tests.emulated_gpu.cublas import CuBLAS
from tests.emulated_gpu.cupy import modules_for
from tests.emulated_gpu.machine import Machine
from tests.emulated_gpu.ptxas import assemble


@contextmanager
def installed():
    """Stand in for CuPy. At the end, `ptxas` must take every kernel that was generated."""
    machine = Machine()
    compile_to_ptx = code_cache.compile_to_ptx

    def keeping_source(text):
        ptx = compile_to_ptx(text)
        machine.sources[ptx] = text
        return ptx

    libraries = {"cublas": CuBLAS(machine)}
    with (
        mock.patch.object(cuda_driver, "import_module", modules_for(machine).__getitem__),
        mock.patch.object(cuda_driver, "load_library", libraries.__getitem__),
        mock.patch.object(code_cache, "compile_to_ptx", keeping_source),
    ):
        yield machine
        machine.drain()
    assemble(machine.sources)
