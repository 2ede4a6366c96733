"""What users of Paddle's static mode do with Programs and with unknown sizes."""

import copy

import numpy as np
import pytest

import framework as fw
import prim
from framework import static


def doubled_sum():
    program = static.Program()
    with static.program_guard(program):
        total = (static.data("x", [None]) * 2).sum()
    return program, total


def test_a_value_is_fetched_by_its_name_from_the_program_and_its_copies():
    program, total = doubled_sum()
    for source in (program, program.clone(for_test=True), static.decompose(program.clone())):
        assert static.Executor().run(source, {"x": [1, 2]}, [total.name]) == [6]


def test_a_name_from_another_program_is_refused():
    (program, total), (_, other) = doubled_sum(), doubled_sum()
    assert total.name != other.name
    with pytest.raises(ValueError, match="named"):
        static.Executor().run(program, {"x": [1]}, [other.name])


def test_copying_a_program_points_to_clone():
    with pytest.raises(TypeError, match="clone"):
        copy.deepcopy(doubled_sum()[0])


def test_is_primitive_answers_for_gradients_branches_and_loops():
    program = static.Program()
    with static.program_guard(program), prim.prim_guard():
        x = static.data("x", [3])
        x.stop_gradient = False
        y = static.nn.cond(x.sum() > 0, lambda: fw.nn.functional.gelu(x), lambda: -x)
        static.gradients(y, x)
        static.nn.while_loop(lambda v: v.sum() < 0, lambda v: [v + 1], [y.detach()])
    assert all(prim.is_primitive(op.type) for op in program.ops)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x: x * 2 if x.shape != [1, 2] else x * 3,
        lambda x: x * 2 if x.shape[0] - 1 == 0 else x * 3,
        lambda x: x * 2 if x.shape[0] == x[:2].shape[0] else x * 3,
        lambda x: x * 2 if x.size == 2 else x * 3,
        lambda x: x * x.shape[0] ** 0.5,
        lambda x: x * (1 / x.shape[0]),
        lambda x: x * (0.5 * x.shape[0]),
    ],
)
def test_python_that_needs_an_open_size_gets_the_real_one(function):
    compiled = fw.jit.to_static(function, input_spec=[static.InputSpec([None, 2])])
    for x in (fw.ones([3, 2]), fw.ones([1, 2]), fw.ones([4, 2])):
        np.testing.assert_array_equal(compiled(x), function(x))


USES_OF_A_SIZE = {
    "reshape": lambda x, n: x.reshape([n * 2, -1]),
    "reshape_size": lambda x, n: x.reshape([x.size]),
    "half": lambda x, n: x[: n // 2],
    "from_end": lambda x, n: x[n - 1],
    "negated": lambda x, n: x[-n:],
    "remainder": lambda x, n: x * (n % 3),
    "divide": lambda x, n: x.sum() / n + n / x + x.sum() / x.size,
    "power": lambda x, n: x**n,
    "compare": lambda x, n: (x > n).astype("float32"),
    "expand": lambda x, n: x[:1].expand([n + 1, -1]),
    "broadcast_to": lambda x, n: fw.broadcast_to(x[0], x.shape),
    "tile": lambda x, n: x[:1].tile([n, 1]),
    "full": lambda x, n: fw.full([n, 2], n) + fw.zeros(x.shape),
    "arange": lambda x, n: fw.arange(1, n + 1),
    "eye": lambda x, n: fw.eye(n),
    "split": lambda x, n: fw.split(x, [n - 1, 1])[0],
    "slice": lambda x, n: fw.slice(x, [0], [1], [n]),
    "to_tensor": lambda x, n: fw.to_tensor([n, 2]),
}


@pytest.mark.parametrize("use", USES_OF_A_SIZE.values(), ids=USES_OF_A_SIZE)
def test_an_unknown_size_can_be_passed_back_to_ops(use):
    program = static.Program()
    with static.program_guard(program):
        x = static.data("x", [None, 2])
        result = use(x, x.shape[0])
    data = np.arange(1, 9, dtype="float32").reshape(4, 2)
    (found,) = static.Executor(compile=False).run(program, {"x": data}, [result])
    np.testing.assert_allclose(found, use(fw.to_tensor(data), 4), rtol=1e-6)
