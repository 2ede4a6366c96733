"""Everything that knows the CPU: code generation, threads and memory, behind `backend`.

`schedule` turns a graph into launches of the kernels in `loops` and `tiles`, and into calls of
ops' own kernels, which may be those in `rows`. An `executable` runs these in `stages`. Every
kernel follows the `calling_convention`, is compiled through `code_cache`, and is run by `driver`
on the pool in `threads`. `scratch` plans and lends the memory for intermediate values.
"""
