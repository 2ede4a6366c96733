"""Everything that knows the CPU: code generation, threads and memory."""
