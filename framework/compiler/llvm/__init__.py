"""Generated code for the host and for GPUs: LLVM assembly, written as text for llvmlite."""
