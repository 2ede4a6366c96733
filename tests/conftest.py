import gc
from contextlib import nullcontext

import pytest

import framework as fw
from framework.compiler import compiler_options
from tests.deferring import always_deferring


def shard(text):
    """Parse "K/N" into the slice of the collected tests that is the Kth of N."""
    number, count = map(int, text.split("/"))
    if not 1 <= number <= count:
        raise ValueError(text)
    return slice(number - 1, None, count)


def pytest_addoption(parser):
    parser.addoption(
        "--shard",
        type=shard,
        default="1/1",
        metavar="K/N",
        help="run every Nth collected test, starting from the Kth",
    )
    parser.addoption(
        "--auto-compile",
        choices=["compiled", "interpreted"],
        help="run every test inside auto_compile, with every graph run that way",
    )
    parser.addoption(
        "--gpu",
        choices=["emulated", "real"],
        help="the device behind the CUDA place. With `real`, it is an error if there is none",
    )
    parser.addoption(
        "--default-place", default="cpu", help="make this the place of new tensors in every test"
    )


def pytest_collection_modifyitems(config, items):
    items[:] = items[config.getoption("shard")]


def pytest_collection_finish(session):
    # Each file has a process of its own, whose collector would walk all the modules many times.
    gc.freeze()


@pytest.fixture(scope="session")
def device(request):
    """The emulated machine behind the CUDA place, or None if that is a real GPU."""
    if request.config.getoption("gpu") == "real":
        fw.CUDAPlace(0)
        yield None
        return
    from tests import emulated_gpu

    with emulated_gpu.installed() as machine:
        yield machine


@pytest.fixture(autouse=True)
def fresh_global_state(request):
    """Each test starts from one seed, and cannot leave its mode or its defaults to the next."""
    if request.config.getoption("gpu"):
        request.getfixturevalue("device")
    fw.set_device(request.config.getoption("default_place"))
    fw.seed(0)
    dtype = fw.get_default_dtype()
    way = request.config.getoption("auto_compile")
    block = always_deferring(compiles=way == "compiled") if way else nullcontext()
    with compiler_options(verify=True), block:
        yield
    fw.disable_static()
    fw.set_default_dtype(dtype)
