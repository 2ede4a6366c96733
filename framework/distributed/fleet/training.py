"""Sets up a job in which every rank trains the whole model on its own part of the data."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from framework.distributed.collectives import barrier
from framework.distributed.group import get_rank, get_world_size, init_parallel_env
from framework.nn import Layer
from framework.parallel import DataParallel

T = TypeVar("T")


@dataclass(slots=True)
class DistributedStrategy:
    """The options of data-parallel training. Setting any other of Paddle's is an error.

    Attributes:
        find_unused_parameters: As for `DataParallel`.
        hybrid_configs: "dp_degree" may be the number of ranks, and any other degree 1.
    """

    find_unused_parameters: bool = False
    hybrid_configs: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Fleet:
    strategy: DistributedStrategy = field(default_factory=DistributedStrategy)


_FLEET = _Fleet()


def _adopt(strategy: DistributedStrategy) -> None:
    for option, value in strategy.hybrid_configs.items():
        # Paddle reads a "dp_degree" of -1 or 1 as all the ranks that are left.
        allowed = (-1, 1, get_world_size()) if option == "dp_degree" else (1,)
        if not option.endswith("_degree") or value not in allowed:
            raise NotImplementedError(
                f"fleet: hybrid_configs has {option}={value!r}, but training can only be "
                f"data-parallel over all {get_world_size()} ranks."
            )
    _FLEET.strategy = strategy


def init(
    role_maker: None = None,
    is_collective: bool = False,
    strategy: DistributedStrategy | None = None,
    log_level: int | str = "INFO",
) -> None:
    """Join the job. With several ranks, `is_collective` must be true: none is a server."""
    if role_maker is not None or (not is_collective and get_world_size() > 1):
        raise NotImplementedError(
            "fleet.init: there are no parameter servers. Pass is_collective=True and no role_maker."
        )
    _adopt(strategy or DistributedStrategy())
    init_parallel_env()


def distributed_model(model: Layer) -> Layer:
    """Wrap `model` in `DataParallel`. In a job of one rank, return it as it is."""
    if get_world_size() == 1:
        return model
    return DataParallel(model, find_unused_parameters=_FLEET.strategy.find_unused_parameters)


def distributed_optimizer(optimizer: T, strategy: DistributedStrategy | None = None) -> T:
    """Return `optimizer` itself: given the averaged gradients, every rank takes the same step."""
    if strategy is not None:
        _adopt(strategy)
    return optimizer


def worker_index() -> int:
    """Return this process's rank."""
    return get_rank()


def worker_num() -> int:
    """Return the number of ranks."""
    return get_world_size()


def is_first_worker() -> bool:
    """Say whether this is rank 0."""
    return get_rank() == 0


def barrier_worker() -> None:
    """Wait until every rank has made this call."""
    barrier()
