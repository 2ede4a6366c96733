"""What the CUDA backend reports about how each part of a graph runs."""

from framework.compiler.decisions import Reason


class OnDevice(Reason):
    """What runs on the GPU."""

    SUMMARY = (
        "{place}: {launches:kernel/kernels} and {products:cuBLAS product/cuBLAS products} in "
        "{graphs:CUDA graph/CUDA graphs}, with {scratch_bytes:,} bytes of scratch"
    )
    ON_ITS_OWN = "{op}: runs on the GPU between CUDA graphs, and may wait for it"


class OnHost(Reason):
    """Why an op's operands are copied to the host, and its results back."""

    NO_KERNEL = "{op}: visits the host, as it has no GPU kernel for {operands}"
    CALLS_PYTHON = "{op}: runs Python code between CUDA graphs"
