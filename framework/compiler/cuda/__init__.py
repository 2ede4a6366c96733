"""Everything that knows NVIDIA's GPUs, behind `backend`.

`schedule` turns a graph into launches of generated kernels (`nests`, `scans`, `sorting`, `rows`,
`sources`) and of cuBLAS (`products`). A `routine` runs those in `stages`, which a compiled graph
replays as CUDA graphs. An eager op is a routine too (`eager`), unless `linalg` or the host has it.
Every kernel follows the convention in `launches`, and is compiled through `code_cache`.
"""
