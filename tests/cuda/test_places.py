"""Choosing a place, moving between places, sharing memory, and what goes wrong."""

import copy
import pickle
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import framework as fw
from framework import nn, static
from framework.core import cuda_driver
from framework.core.placement import PlaceError
from tests.places import assert_on_gpu_and_close, in_place

CPU = fw.CPUPlace()


@pytest.fixture
def gpu():
    return fw.CUDAPlace(0)


@pytest.fixture
def cupy():
    return cuda_driver.import_module("cupy")


def test_the_default_stays_the_cpu_until_it_is_changed(gpu):
    assert fw.is_compiled_with_cuda() and fw.device.cuda.device_count() >= 1
    assert (fw.get_device(), fw.ones([1]).place) == ("cpu", CPU)
    kept = fw.ones([2, 2])
    assert fw.set_device("gpu") == gpu
    assert (fw.get_device(), repr(gpu), gpu.get_device_id()) == ("gpu:0", "Place(gpu:0)", 0)
    made = [fw.to_tensor(1), fw.zeros([2]), fw.eye(2), fw.arange(3), fw.tril_indices(2, 2)]
    assert {x.place for x in [*made, fw.randn([2]), nn.Linear(1, 1).weight]} == {gpu}
    derived = [fw.tril(kept), fw.zeros_like(kept), fw.rand_like(kept), fw.to_tensor(kept), kept + 1]
    assert {x.place for x in [*derived, kept.new_ones(2), fw.ones([1], device="cpu")]} == {CPU}


def test_moving_a_tensor_carries_its_gradient_back(gpu):
    x = fw.to_tensor([1.0, 2.0], stop_gradient=False)
    y = x.cuda()
    assert y.is_cuda and y.cuda() is y and x.cpu() is x and x.to(y).place == gpu
    assert "Place(gpu:0)" in repr(y)
    (slope,) = fw.grad((y**3).cpu().sum(), x, create_graph=True)
    slope.sum().backward()
    assert (slope.place, x.grad.place) == (CPU, CPU)
    assert (slope.tolist(), x.grad.tolist()) == ([3, 12], [6, 12])
    assert fw.func.hessian(lambda x: (x.cuda() ** 3).sum().cpu())(x).tolist() == [[6, 0], [0, 12]]


def test_changes_in_place_keep_the_place(gpu):
    x = fw.zeros([2, 2]).cuda()
    for change in (
        lambda: x.set_value(np.ones((2, 2), "float32")),
        lambda: x.copy_(fw.ones([2, 2])),
        lambda: x.__setitem__(slice(None), 3),
        lambda: x[0].fill_(2),
        x.uniform_,
        x.zero_,
    ):
        change()
        assert x.place == gpu


def test_a_layer_moves_with_its_buffers_and_gradients(gpu):
    layer = nn.BatchNorm1D(2)
    layer(fw.randn([4, 2])).sum().backward()
    weight = layer.weight
    assert layer.to("gpu") is layer and layer.weight is weight and not weight.stop_gradient
    assert {x.place for x in [*layer.parameters(), *layer.buffers(), weight.grad]} == {gpu}
    layer.clear_gradients()
    assert weight.grad.place == copy.deepcopy(layer).double().weight.place == gpu


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: a + b,
        lambda a, b: fw.concat([a, b]),
        lambda a, b: fw.where(a > 0, a, b),
        lambda a, b: a[b.astype("int64")],
        lambda a, b: a.__setitem__(0, b[0]),
        lambda a, b: nn.functional.linear(a, b),
        lambda a, b: fw.grad(a.requires_grad_() * 2, a, b),
        lambda a, b: setattr(a.requires_grad_(), "grad", b),
        lambda a, b: fw.func.jvp(fw.sin, (a,), (b,)),
        lambda a, b: fw.jit.to_static(lambda x: x + b)(a),
        lambda a, b: fw.jit.auto_compile(lambda: (a.requires_grad_() * 2) * b)(),
    ],
)
def test_mixed_places_are_an_error_that_names_both(mix):
    on_gpu = fw.ones([2, 2]).cuda()
    with pytest.raises(PlaceError) as caught:
        mix(on_gpu, fw.ones([2, 2]))
    assert "Place(gpu:0)" in str(caught.value) and "Place(cpu)" in str(caught.value)
    assert on_gpu.tolist() == [[1, 1], [1, 1]]


def test_an_executor_refuses_tensors_from_another_place(gpu):
    weight = fw.ones([2])
    with static.program_guard(program := static.Program()):
        y = static.data("x", [2]) * weight
    with pytest.raises(PlaceError, match=r"for Place\(gpu:0\).*on Place\(cpu\)"):
        static.Executor(gpu).run(program, {"x": np.ones(2, "float32")}, y)


def test_a_compiled_function_is_traced_for_each_place(gpu):
    function = fw.jit.to_static(
        lambda x, y: x * y + fw.to_tensor(float(x.is_cuda), place=x.place), full_graph=True
    )
    for place, expected in ((CPU, 2), (gpu, 3), (CPU, 2)):
        result = function(fw.to_tensor(1.0, place=place), np.array(2, "float32"))
        assert (result.place, result.item()) == (place, expected)


def test_a_compiled_function_that_moves_its_tensors_runs_deferred(gpu):
    weight = fw.full([2], 3.0).cuda()
    function = fw.jit.to_static(lambda x: (x.cuda() * weight).cpu())
    with pytest.warns(UserWarning, match="runs deferred"):
        result = function(fw.ones([2]))
    assert (result.place, result.tolist()) == (CPU, [3, 3])


def test_the_random_stream_goes_on_after_a_compiled_step_on_the_gpu():
    def draws(place):
        fw.seed(0)
        compiled = fw.jit.to_static(fw.rand_like)
        results = [compiled(fw.zeros([3], device=x)) for x in (place, "cpu", place)]
        return [x.tolist() for x in (*results, fw.rand([3]))], fw.get_rng_state()

    assert draws("gpu") == draws("cpu")


@pytest.mark.parametrize(("source", "target"), [("gpu", "cpu"), ("cpu", "gpu")])
def test_files_from_either_place_load_on_the_other(source, target, tmp_path):
    x = np.ones((1, 3), "float32")
    with in_place(source):
        layer = nn.Linear(3, 2)
        optimizer = fw.optimizer.Adam(parameters=layer.parameters())
        layer(fw.to_tensor(x)).sum().backward()
        optimizer.step()
        fw.save([layer.state_dict(), optimizer.state_dict()], tmp_path / "state")
        fw.jit.save(layer, tmp_path / "model", [static.InputSpec([None, 3])])
        expected = layer(fw.to_tensor(x)).numpy()
        optimizer.step()
    with in_place(target):
        weights, state = fw.load(tmp_path / "state")
        twin = nn.Linear(3, 2)
        twin.set_state_dict(weights)
        resumed = fw.optimizer.Adam(parameters=twin.parameters())
        resumed.set_state_dict(state)
        twin(fw.to_tensor(x)).sum().backward()
        resumed.step()
        answer = fw.jit.load(tmp_path / "model")(fw.to_tensor(x))
        assert {weights["bias"].place, twin.weight.place, answer.place} == {fw.ones([]).place}
    np.testing.assert_allclose(answer.numpy(), expected, rtol=1e-6)
    np.testing.assert_allclose(twin.weight.numpy(), layer.weight.numpy(), rtol=1e-6)


def test_a_pickle_opens_on_the_cpu_if_its_gpu_is_missing(gpu, monkeypatch):
    pickled = pickle.dumps(fw.arange(3).cuda())
    assert pickle.loads(pickled).place == gpu
    monkeypatch.setattr(cuda_driver, "import_module", without_cupy)
    assert (pickle.loads(pickled).place, pickle.loads(pickled).tolist()) == (CPU, [0, 1, 2])


@pytest.mark.parametrize("make", [lambda: fw.zeros([40]), lambda: fw.arange(40.0)])
def test_dlpack_shares_memory_with_the_exported_tensor_and_no_other(make, cupy):
    with in_place("gpu"):
        x = make()
        before = x.numpy()
        earlier = x.clone()
        shared = cupy.from_dlpack(x)
        later = x.clone()
        shared[0] = 7
        assert x.__dlpack_device__() == (2, 0)
        assert x[0].item() == 7 and cupy.from_dlpack(x).data.ptr == shared.data.ptr
        for other in (earlier, later, make()):
            assert_array_equal(other.numpy(), before)


def test_dlpack_imports_without_a_copy(cupy, gpu):
    source = cupy.asarray(np.arange(6.0).reshape(2, 3))
    tensors = [fw.from_dlpack(source), fw.from_dlpack(source.__dlpack__())]
    source[0, 0] = 9
    for x in tensors:
        assert (x.place, (x * 2).tolist()) == (gpu, [[18, 2, 4], [6, 8, 10]])
    assert_array_equal(np.from_dlpack(tensors[0], device="cpu"), source.get())


def without_cupy(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, None)
        return real_import(name)


real_import = cuda_driver.import_module


def driver_that(count, version=13000):
    runtime = SimpleNamespace(getDeviceCount=count, driverGetVersion=lambda: version)
    return lambda _: SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))


def fail_as_without_a_driver():
    raise RuntimeError("cudaErrorInsufficientDriver")


@pytest.mark.parametrize(
    ("importer", "advice"),
    [
        (without_cupy, "extra cuda12 or cuda13"),
        (driver_that(fail_as_without_a_driver), "InsufficientDriver.*nvidia-smi"),
        (driver_that(lambda: 1, version=12000), "CUDA 12.1 or later"),
    ],
)
def test_without_a_usable_gpu_each_way_in_says_what_to_do(importer, advice, monkeypatch):
    monkeypatch.setattr(cuda_driver, "import_module", importer)
    monkeypatch.setattr(cuda_driver, "DEVICES", {})
    layer = nn.Linear(1, 1)
    assert not fw.is_compiled_with_cuda() and fw.device.cuda.device_count() == 0
    for attempt in (
        fw.CUDAPlace,
        fw.ones([1]).cuda,
        lambda: fw.set_device("gpu"),
        lambda: layer.to("gpu"),
        lambda: static.Executor("gpu"),
    ):
        with pytest.raises(cuda_driver.DeviceError, match=advice):
            attempt()
    assert (fw.get_device(), layer.weight.place) == ("cpu", CPU)


def test_a_wrong_index_or_name_is_refused():
    count = fw.device.cuda.device_count()
    for place in (count, -1):
        with pytest.raises(ValueError, match=f"from 0 to {count - 1}"):
            fw.CUDAPlace(place)
    with pytest.raises(ValueError, match="'xpu' is not a place"):
        fw.set_device("xpu")
    assert fw.get_device() == "cpu"


def test_running_out_of_memory_changes_nothing():
    with in_place("gpu"):
        weight = fw.ones([3], requires_grad=True)
        optimizer = fw.optimizer.SGD(0.5, [weight])

        @fw.jit.to_static
        def step(x):
            weight.sum().backward()
            optimizer.step()
            return x[:, None] * x

        huge = fw.ones([2**20])
        for attempt in (lambda: huge[:, None] * huge, lambda: step(huge)):
            with pytest.raises(MemoryError, match=r"gpu:0 has no room .* smaller batch"):
                attempt()
        assert weight.tolist() == [1] * 3 and weight.grad is None
        step(fw.ones([2]))
        assert weight.tolist() == [0.5] * 3


def test_the_last_gpu_works_and_leaves_the_current_device_alone(cupy, gpu):
    last = fw.CUDAPlace(fw.device.cuda.device_count() - 1)
    x = fw.rand([12, 12], "float64")
    function = fw.jit.to_static(lambda x: fw.linalg.inv(x @ x.T).sum(0) + x.sort(0))
    results = [function(x.to(last)) for _ in range(3)]
    fw.device.synchronize(last)
    assert results[-1].place == last and cupy.cuda.runtime.getDevice() == 0
    assert_on_gpu_and_close(results[-1].to(gpu), function(x), 1e-7)


def test_an_anomaly_is_found():
    with fw.autograd.detect_anomaly(), pytest.raises(FloatingPointError, match="sqrt"):
        fw.sqrt(-fw.ones([2]).cuda())
