"""Steps an optimizer with given gradients, in each mode."""

import numpy as np

import framework as fw

MODES = ["eager", "static", "compiled"]


def stepper(mode, params, optimizer):
    """A function that takes one step with the given gradients."""

    def loss(gradients):
        return sum((p * g).sum() for p, g in zip(params, gradients, strict=True))

    if mode == "static":
        program = fw.static.Program()
        with fw.static.program_guard(program):
            optimizer.minimize(
                loss([fw.static.data(str(k), p.shape, p.dtype) for k, p in enumerate(params)])
            )
        return lambda *gradients: fw.static.Executor().run(
            program, {str(k): g for k, g in enumerate(gradients)}
        )

    def step(*gradients):
        loss(gradients).backward()
        optimizer.step()
        optimizer.clear_grad()

    run = fw.jit.to_static(step, full_graph=True) if mode == "compiled" else step
    return lambda *gradients: run(
        *(fw.to_tensor(g, p.dtype) for p, g in zip(params, gradients, strict=True))
    )


def leaf(values, dtype="float64"):
    return fw.to_tensor(np.array(values), dtype, stop_gradient=False)
