"""Generates the native kernel of a row-wise region.

`linking` and `ordering` turn the region's steps into loops and other tasks, and `tile_layout` gives
their values room. `tile_kernel` emits the code, with `step_emitter` and `microkernels`, and for a
long region with `task_table`. `launches` puts it in a schedule, between the two small kernels of
`boundary_kernels`.
"""
