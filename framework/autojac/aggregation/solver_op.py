"""The former home of `solve_weights`, which `prim` now registers."""
