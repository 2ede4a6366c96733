"""Native code: LLVM assembly written as text with explicit vector types, and loaded by llvmlite."""
