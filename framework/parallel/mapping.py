"""`pmap`: binds a call's arguments, and chooses how its replicas run."""

import contextvars
import functools
import inspect
import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from framework import tree
from framework.calculus.batching import unbatch
from framework.core.host_state import guarded
from framework.core.mapped_axes import MappedAxis, mapped_axes, mapping
from framework.core.tensor import constant
from framework.func.arguments import Function, as_tensors, positions, tensors, transformed
from framework.func.mapping import MappedArguments, call_batched, leaf_axes, placed
from framework.jit import StaticFunction
from framework.jit.switches import RUN_EAGERLY
from framework.parallel.devices import device_count
from framework.parallel.in_turn import call_in_turn
from framework.parallel.mpi import world
from framework.parallel.on_threads import call_on_threads, of_first_replica
from framework.parallel.switches import FAKING, PMAP_OBSERVERS
from prim.operand import RECORDER
from prim.value import Value


class MappedFunction:
    """What `pmap` returns."""

    def __init__(
        self,
        fn: Function,
        axis_name: Hashable,
        in_axes: Any,
        out_axes: Any,
        static: tuple[int, ...],
        axis_size: int | None,
        backend: str,
    ) -> None:
        transformed("pmap", fn)(self)
        self._fn = fn
        self._name = axis_name
        self._size = axis_size
        self._backend = backend
        self._in_axes = in_axes
        self._out_axes = out_axes
        self._static = static
        self._observers = PMAP_OBSERVERS.get()
        # `to_static` supplies the cache, the guards and the reasons for retracing.
        traced = transformed("pmap", fn)(lambda *args, **kwargs: self._run(args, kwargs))
        # Made in an empty context, so that observers of `to_static` do not take it for the user's.
        self._compiled = contextvars.Context().run(StaticFunction, traced, None, static, True)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        for observer in self._observers:
            observer(self, *args, **kwargs)
        args, kwargs = self._by_position(args, kwargs)
        faking = guarded("fake_pmap", FAKING.get)
        if faking is not None:
            if faking.jit_result:
                return self._compiled(*args, **kwargs)
            # Arrays become tensors, shared ones too, as they do on their way into compiled code.
            static = {k % len(args) for k in self._static}
            args = tuple(x if k in static else as_tensors(x) for k, x in enumerate(args))
            return self._run(args, as_tensors(kwargs))
        for k in self._static:
            if not isinstance(args[k], Hashable):
                raise ValueError(
                    f"pmap: static argument {k} must be hashable, "
                    f"but is a {type(args[k]).__name__}."
                )
        if self._backend == "mpi":
            world()  # A trace could not account for all that starting MPI does.
        # Replicas need compiled code to run at once, so only `fake_pmap` makes them eager.
        token = RUN_EAGERLY.set(False)
        try:
            return self._compiled(*args, **kwargs)
        finally:
            RUN_EAGERLY.reset(token)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def _by_position(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Move keywords and defaults to the positions that `in_axes` or `static` refer to."""
        listed = len(self._in_axes) if isinstance(self._in_axes, tuple | list) else 0
        needed = max([listed, *(k + 1 for k in self._static)])
        args = list(args)
        kwargs = dict(kwargs)
        if len(args) < needed:
            parameters = list(inspect.signature(self._fn).parameters.values())
            for parameter in parameters[len(args) : needed]:
                value = kwargs.get(parameter.name, parameter.default)
                is_movable = parameter.kind is parameter.POSITIONAL_OR_KEYWORD
                if not is_movable or value is parameter.empty:
                    break
                kwargs.pop(parameter.name, None)
                args.append(value)
        if not all(-len(args) <= k < len(args) for k in self._static):
            raise ValueError(
                f"pmap: static_broadcasted_argnums is {self._static}, "
                f"but there are {len(args)} arguments."
            )
        return tuple(args), kwargs

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        faking = guarded("fake_pmap", FAKING.get)
        if self._backend == "mpi":
            return self._run_as_rank(args, kwargs)
        if faking is not None and faking.fake_parallel_axis:
            shared = MappedArguments("pmap", (), {}, None, 1)
            stacks, structure = self._run_replicas(
                lambda: self._fn(*args, **kwargs), shared, is_fake=True
            )
            return tensors(structure, [of_first_replica(stack) for stack in stacks])
        arguments = MappedArguments("pmap", args, kwargs, self._axes_of(args), self._size)
        stacks, structure = self._run_replicas(self._fn, arguments, is_fake=faking is not None)
        axes = leaf_axes("pmap: out_axes", self._out_axes, tensors(structure, stacks), "the result")
        pairs = zip(stacks, axes, strict=True)
        return tensors(
            structure,
            [of_first_replica(x) if axis is None else placed("pmap", x, axis) for x, axis in pairs],
        )

    def _axes_of(self, args: Sequence[Any]) -> Any:
        is_listed = isinstance(self._in_axes, tuple | list)
        if is_listed and len(self._in_axes) != len(args):
            return self._in_axes  # `MappedArguments` explains the mismatch.
        static = {k % len(args) for k in self._static}
        axes = self._in_axes if is_listed else [self._in_axes] * len(args)
        return [None if k in static else axis for k, axis in enumerate(axes)]

    def _run_replicas(
        self, fn: Function, arguments: MappedArguments, is_fake: bool
    ) -> tuple[list[Value], tree.Structure]:
        """Return all replicas' results, each stacked along axis 0, and the structure of one's."""
        size = int(arguments.size)
        outer_axes = mapped_axes()
        if size < 1:
            raise ValueError(
                "pmap: the mapped axis is empty, and there must be at least one replica."
            )
        if is_fake and RECORDER.get() is None:
            return call_in_turn(fn, arguments, self._name)
        if not is_fake:
            outer_sizes = [int(axis.size) for axis in outer_axes if axis.backend == "threads"]
            needed = size * math.prod(outer_sizes)
            if not guarded("the number of devices", lambda: needed <= device_count()):
                raise ValueError(
                    f"pmap: {needed} replicas need as many devices, but device_count() is "
                    f"{device_count()}. Call fw.parallel.set_n_cpu_devices, or use fw.func.vmap."
                )
            if all(axis.backend == "vmap" for axis in outer_axes):
                return call_on_threads(fn, arguments, self._name)
        # Inside a replica, whose thread is all that it has, the inner replicas run as one batch.
        result, level = call_batched("pmap", fn, arguments, MappedAxis(self._name, size, "vmap"))
        leaves, structure = tree.flatten(result)
        return [unbatch(leaf.value, level, size) for leaf in leaves], structure

    def _run_as_rank(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ranks = world()
        if self._size not in (None, ranks.size):
            raise ValueError(
                f"pmap: axis_size is {self._size}, but the MPI job has {ranks.size} ranks."
            )
        if any(axis.backend != "vmap" for axis in mapped_axes()):
            raise ValueError('pmap: backend="mpi" must be the outermost pmap.')
        axis = MappedAxis(self._name, ranks.size, "mpi")
        with mapping(axis, constant(np.asarray(ranks.rank, np.int64))):
            return self._fn(*args, **kwargs)


def pmap(
    fn: Function,
    axis_name: Hashable = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Sequence[int] = (),
    axis_size: int | None = None,
    backend: str | None = None,
) -> MappedFunction:
    """Compile `fn`, and run it on each slice of its arguments at once, a thread for each.

    `in_axes` and `out_axes` are as in `vmap`, except that None in `out_axes` takes replica 0's
    value. Arguments at `static_broadcasted_argnums` are part of the trace. With `backend="mpi"`
    each rank is one replica: it passes its own slice and gets its own result, with no mapped axis.
    """
    if backend not in (None, "cpu", "threads", "mpi"):
        raise ValueError(f'pmap: backend must be "threads" or "mpi", not {backend!r}.')
    static = positions("pmap: static_broadcasted_argnums", static_broadcasted_argnums)
    return MappedFunction(fn, axis_name, in_axes, out_axes, static, axis_size, backend or "threads")
