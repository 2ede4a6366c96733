"""What is run. A case holds every process that its ratios compare, so no ratio mixes two runs."""

from typing import NamedTuple

PINNS = ("burgers", "ks", "plate", "poisson10")
JAX = ("jax-rev", "jax-fwd", "jax-mixed", "jax-jet")
SCRIPTS = (
    "beam",
    "navier_stokes",
    "elasticity",
    "helmholtz",
    "inverse_diffusion",
    "inverse_lorenz",
    "deeponet",
)
RECIPES = (
    *("pirate", "pirate_batch", "cavity", "cavity_batch", "spinn", "deeponet", "kan", "vpinn"),
    *("siren", "schnet", "vmc", "wgan_gp", "maml", "neural_ode", "gauss_newton", "soap"),
)
PADDLESCIENCE = ("cavity", "plate")
WIDE_POINTS = (1024, 10_240)
MANY_POINTS = {"burgers": 1_000_000, "ks": 409_600, "plate": 204_800, "poisson10": 204_800}


class Run(NamedTuple):
    """One process: a script of this folder, which prints one JSON line, and its arguments."""

    command: tuple[str, ...]
    peer: bool = False
    threads: int | None = None
    ranks: int | None = None
    # Whether it does the case's own work, so that its losses must be those of the others.
    compared: bool = True
    # What stands between `python` and the script.
    prefix: tuple[str, ...] = ()


Case = dict[str, Run]


def _engines(script: str, arguments: tuple[str, ...], *engines: str) -> Case:
    return {
        engine: Run((script, engine, *arguments), peer=not engine.startswith("fw"))
        for engine in engines
    }


def _pinn(problem: str) -> Case:
    one_thread = Run(("pinn.py", "fw-jit", problem), threads=1)
    return _engines("pinn.py", (problem,), "fw-jit", "torch", "fw-eager", *JAX) | {
        "fw-jit, 1 thread": one_thread
    }


def _unedited(problem: str) -> Case:
    return {
        "fw": Run(("deepxde_scripts.py", "paddle", problem), prefix=("-m", "framework", "run")),
        "torch": Run(("deepxde_scripts.py", "pytorch", problem), peer=True),
    }


def _recipe(name: str) -> Case:
    # On two threads JAX does not finish a step of vmc.
    threads = 1 if name == "vmc" else None
    runs = _engines("recipes.py", (name,), "fw-jit", "torch", "jax")
    return {engine: run._replace(threads=threads) for engine, run in runs.items()}


def _general(workload: str, *engines: str) -> dict[str, Case]:
    return {workload: _engines("general.py", (workload,), *engines)}


# The most telling come first, so that a run that is cut short has them.
CASES: dict[str, Case] = {
    **{name: {"probe": Run(("probes.py", name))} for name in ("matmul_rate", "import_time")},
    **{problem: _pinn(problem) for problem in PINNS},
    **{f"recipe_{name}": _recipe(name) for name in RECIPES},
    "cliffs": {"probe": Run(("cliffs.py",))},
    "wide_memory": {f"{n} points": Run(("probes.py", "wide_memory", str(n))) for n in WIDE_POINTS},
    **{f"script_{problem}": _unedited(problem) for problem in SCRIPTS},
    **{
        f"paddlescience_{problem}": _engines("paddlescience.py", (problem,), "fw-auto", "paddle")
        for problem in PADDLESCIENCE
    },
    **{
        f"deferral_{name}": {"probe": Run(("deferral.py", name))}
        for name in ("pinns", "never_repeating", "storms")
    },
    **_general("tanh6", "fw-jit", "jax"),
    **_general("small_ops", "fw-eager", "torch"),
    **_general("classifier", "fw-jit", "torch", "fw-eager", "jax"),
    **_general("transformer", "fw-jit", "torch", "jax"),
    **_general("sparse_adagrad", "fw-jit", "torch"),
    **_general("jacobian_descent", "fw-jit", "torch"),
    "order8": _engines("pinn.py", ("order8",), "fw-jit", "jax-jet")
    | {"fw-jit, order 4": Run(("pinn.py", "fw-jit", "order4"), compared=False)},
    "poisson100": _engines("pinn.py", ("poisson100",), "fw-jit", "torch"),
    "per_example": _engines("per_example.py", (), "fw-jit", "jax"),
    "mpi_scaling": {f"{n}-rank": Run(("mpi_scaling.py",), ranks=n) for n in (1, 2)},
    **{
        name: {"probe": Run(("probes.py", name))}
        for name in ("new_batch_size", "derivative_error", "long_programs")
    },
    **{
        f"deepxde_{problem}": _engines("deepxde_training.py", (problem,), "fw", "paddle")
        for problem in ("burgers", "beam", "deeponet")
    },
    **{f"{p}_float64": _engines("pinn.py", (p, "float64"), "fw-jit", "torch", *JAX) for p in PINNS},
    **{
        f"{p}_100x": _engines("pinn.py", (p, "float32", str(MANY_POINTS[p])), "fw-jit")
        for p in PINNS
    },
}
