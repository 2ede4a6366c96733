"""A change to a view reaches its source under `install_as_paddle()`, and otherwise warns.

Which results are views is as in Paddle 3.3.1. NumPy's own views give the expected elements.
"""

import copy
import gc
import importlib
import pickle
import sys
import warnings
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import framework as fw
from framework.core.views import link_of, recorded_links

pytestmark = pytest.mark.filterwarnings("error")
compiled = fw.jit.to_static(full_graph=True)
modes = pytest.mark.parametrize("mode", [lambda f: f, compiled], ids=["eager", "compiled"])


@pytest.fixture
def paddle():
    fw.compat.install_as_paddle()
    yield importlib.import_module("paddle")
    for name in [name for name in sys.modules if name.split(".")[0] == "paddle"]:
        del sys.modules[name]


def grid():
    return fw.arange(6.0).reshape([2, 3]).clone()


def leaf(values=(1.0, 2.0)):
    return fw.to_tensor(values, stop_gradient=False)


def step(p):
    """Multiply `p` by 0.5, as an optimizer's step."""
    (p * p).sum().backward()
    fw.optimizer.SGD(0.25, parameters=[p]).step()
    p.clear_grad()


def warns_of_lost_write():
    return pytest.warns(UserWarning, match=r"does not have the change made at .*test_views.py")


VIEWS = [
    "x.detach()",
    "x.reshape([6])",
    "x.reshape([2, 3])",
    "x.view(3, 2)",
    "x.view_as(fw.ones([6]))",
    "x.flatten()",
    "x.unflatten(1, [3, 1])",
    "x.squeeze()",
    "x.unsqueeze(1)",
    "fw.atleast_2d(x[1])",
    "x.transpose([1, 0])",
    "x.unsqueeze(0).permute(2, 0, 1)",
    "x.T",
    "x.mT",
    "x.t()",
    "x.moveaxis(0, 1)",
    "x.swapaxes(0, 1)",
    "x.unbind(1)[2]",
    "x.diagonal(1)",
    "fw.slice(x, [1], [1], [3])",
    "fw.strided_slice(x, [1], [0], [3], [2])",
    "fw.nn.Flatten(0)(x)",
    "x.T[1:].T",
    "x.T.reshape([3, 2, 1])",
    "x.T.T.flatten()[1:5]",
    "x[1].reshape([3, 1]).detach()",
    "x[:, ::2].unsqueeze(0)",
    "x[:, 1].reshape([1, 2])",
    "x.data.view(-1)",
    "x.detach().data",
    "x.detach().unsqueeze_(0)",
    "x.flatten().contiguous()",
]
COPIES = [
    "x.clone()",
    "x.split(2)[0]",
    "x.chunk(2)[0]",
    "x.unstack()[0]",
    "x.tensor_split(2)[0]",
    "x.expand([1, 2, 3])",
    "x.diag()",
    "x.flip(0)",
    "x.rot90()",
    "x.T.reshape([6])",
    "x.T.flatten()[1:]",
    "x[:, :2].flatten()",
    "x.T.contiguous()",
    "x.T[[0]]",
    "fw.einsum('ij->ji', x)",
]
WRITES = {
    "method": lambda v, new: v.scale_(0).add_(new),
    "items": lambda v, new: v.__setitem__(..., new),
    "set_value": lambda v, new: v.set_value(new),
    "copy_": lambda v, new: v.copy_(new),
    "data": lambda v, new: setattr(v, "data", new),
    "assign": lambda v, new: fw.assign(new, v),
    "initializer": lambda v, new: fw.nn.initializer.Assign(new)(v),
}


def take(expression, x):
    return eval(expression, {"fw": fw, "x": x})


def after_write(expression):
    """Return new elements for a view of `grid()`, and the grid that has them."""
    positions = take(expression, grid()).numpy()
    expected = np.arange(6, dtype="float32")
    expected[positions.astype(int)] = 10 + 2 * positions
    return fw.to_tensor(10 + 2 * positions), expected.reshape(2, 3)


@pytest.mark.usefixtures("paddle")
class TestAsPaddle:
    @pytest.mark.parametrize("expression", VIEWS)
    def test_every_write_reaches_the_source(self, expression):
        new, expected = after_write(expression)
        for write in WRITES.values():
            x = grid()
            write(take(expression, x), new)
            assert_array_equal(x, expected)

    @pytest.mark.parametrize("expression", VIEWS)
    def test_a_kept_view_edits_the_current_elements(self, expression):
        x = grid()
        view = take(expression, x)
        written = after_write(expression)[1] != grid().numpy()
        for _ in range(2):
            x.add_(1)
            view.scale_(2)
        assert_array_equal(x, np.where(written, 4 * grid().numpy() + 6, grid().numpy() + 2))

    @pytest.mark.parametrize("expression", COPIES)
    def test_a_copy_stays_one(self, expression):
        x = grid()
        take(expression, x).add_(1)
        assert_array_equal(x, grid())

    def test_a_reshape_is_a_view_exactly_where_strides_allow(self):
        rng = np.random.default_rng(0)
        for _ in range(150):
            array = np.arange(24.0).reshape(2, 3, 4)
            x = fw.to_tensor(array)
            perm = rng.permutation(3).tolist() if rng.random() < 0.5 else [0, 1, 2]
            choices = [slice(None)] * 3 + [slice(1), slice(2), slice(None, None, 2)]
            key = tuple(choices[k] for k in rng.integers(6, size=3))
            part = array.transpose(perm)[key]
            a, b, c = part.shape
            shape = [[a * b, c], [a, b * c], [-1], [c, 1, b, a]][rng.integers(4)]
            part.reshape(shape)[0] += 100
            x.transpose(perm)[key].reshape(shape)[0] += 100
            assert_array_equal(x, array)

    def test_a_kept_view_in_an_augmented_assignment(self):
        x = grid()
        flat = x.flatten()
        x.add_(10)
        flat[1] += 1
        x.add_(10)
        flat[[0, 5]] *= 2
        flat += 1  # As in Paddle, this makes a new tensor.
        assert x.tolist() == [[40, 22, 22], [23, 24, 50]]

    def test_a_source_that_is_reshaped_in_place(self):
        x = grid()
        column = x.T[0]
        x.flatten_()
        column.fill_(9)
        assert x.tolist() == [9, 1, 2, 9, 4, 5]

    @modes
    def test_gradients_pass_through_a_write(self, mode):
        def function(x, w):
            h = x * x
            h.reshape([2, 1]).T.multiply_(w)
            return h.sum()

        x = leaf()
        w = leaf([3.0, 5.0])
        mode(function)(x, w).backward()
        assert x.grad.tolist() == [6, 20] and w.grad.tolist() == [1, 4]

    @modes
    def test_a_detached_view_and_its_source_keep_their_own_histories(self, mode):
        def function(x, w):
            h = 2 * x
            detached = h.detach()
            detached.add_(w)
            detached.scale_(3)
            return h, detached

        x = leaf()
        w = leaf([3.0, 5.0])
        h, detached = mode(function)(x, w)
        assert h.tolist() == detached.tolist() == [15, 27]
        (h + detached).sum().backward()
        assert x.grad.tolist() == [2, 2] and w.grad.tolist() == [3, 3]

    def test_a_write_through_detach_under_transforms(self):
        def function(x):
            h = fw.log(x)
            with fw.no_grad():
                h.detach().clip_(min=-1)
            return h

        x = fw.to_tensor([0.0, 1.0, 0.25])
        value, tangent = fw.func.jvp(function, (x,), (fw.ones([3]),))
        assert value.tolist() == [-1, 0, -1] and tangent[1:].tolist() == [1, 4]
        assert fw.func.vmap(fw.func.grad(function))(x[1:]).tolist() == [1, 4]

    def test_a_leaf_takes_the_elements_and_stays_a_leaf(self):
        p = leaf()
        column = p.reshape([2, 1])
        column.scale_(3).scale_(2)
        p.detach().add_(1)
        column.sum().backward()
        assert p.is_leaf and p.tolist() == [7, 13] and p.grad.tolist() == [6, 6]

    def test_a_detached_view_that_is_made_a_leaf(self):
        x = grid()
        variable = x.detach().requires_grad_()
        with pytest.raises(ValueError, match="no_grad"):
            variable.add_(1)
        assert_array_equal(x, grid())
        with fw.no_grad():
            variable.add_(1)
        assert_array_equal(x, grid() + 1)
        step(variable)
        with fw.no_grad():
            variable.add_(1)
        assert_array_equal(variable, (grid() + 1) / 2 + 1)

    def test_a_kept_gradient(self):
        p = leaf()
        p.sum().backward()
        kept = p.grad
        p.sum().backward()
        kept.scale_(3)
        assert p.grad.tolist() == [6, 6]
        p.clear_grad()
        p.grad.reshape([2, 1]).add_(5)
        assert p.grad.tolist() == [5, 5]
        p.clear_gradient(False)
        p.sum().backward()
        kept.scale_(2)
        assert p.grad.tolist() == [1, 1] and kept.tolist() == [12, 12]

    def test_a_compiled_function_writes_through_views_on_every_call(self):
        x = grid()
        kept = x.T

        @compiled
        def function(y):
            y.detach().flatten()[0] += 1
            kept[2].scale_(2)

        y = fw.zeros([1, 2])
        for _ in range(2):
            function(y)
            x.add_(1)
        kept[0].zero_()
        assert y.tolist() == [[2, 0]] and x.tolist() == [[0, 3, 11], [0, 6, 23]]

    def test_a_compiled_function_that_changes_a_view_which_it_is_given(self):
        x = grid()
        function = compiled(lambda v: v.add_(10))
        function(x.T[0])
        function(x[1])
        assert x.tolist() == [[10, 1, 2], [23, 14, 15]]

    def test_open_sizes(self):
        def function(x):
            x.reshape([-1])[0] = 7
            x.T.reshape([-1]).zero_()

        x = grid()
        fw.jit.to_static(function, [fw.static.InputSpec([None, 3])], full_graph=True)(x)
        assert x.tolist() == [[7, 1, 2], [3, 4, 5]]

    def test_a_static_program(self):
        state = fw.zeros([2, 1])
        program = fw.static.Program()
        with fw.static.program_guard(program):
            h = 2 * fw.static.data("x", [None, 2])
            h.T[0] = 0
            state.flatten().add_(h.sum(0))
        for _ in range(2):
            feed = {"x": np.ones((3, 2), "float32")}
            (found,) = fw.static.Executor().run(program, feed, [h])
        assert found.tolist() == [[0, 2]] * 3 and state.tolist() == [[0], [12]]


class TestWarning:
    @pytest.mark.parametrize("expression", VIEWS)
    def test_the_source_is_unchanged_and_warns_once(self, expression):
        new, _ = after_write(expression)
        for write in WRITES.values():
            x = grid()
            view = take(expression, x)
            write(view, new)
            assert_array_equal(view, new)
            with warns_of_lost_write():
                assert_array_equal(x.numpy(), grid())
            assert_array_equal(x, grid())

    @pytest.mark.parametrize("expression", COPIES)
    def test_a_copy_does_not_warn(self, expression):
        x = grid()
        take(expression, x).add_(1)
        assert_array_equal(x, grid())

    def test_it_names_the_line_that_wrote_and_points_at_the_one_that_reads(self):
        p = leaf([1.0])
        p.detach().add_(fw.ones([1]))
        line = sys._getframe().f_lineno - 1
        with pytest.warns(UserWarning, match=f"change made at .*test_views.py:{line} ") as caught:
            assert float(p) == 1
        assert (caught[0].filename, caught[0].lineno) == (__file__, line + 3)

    @pytest.mark.parametrize(
        "read",
        [
            repr,
            fw.sin,
            copy.deepcopy,
            pickle.dumps,
            lambda p: 2 * p,
            lambda p: p[0],
            compiled(lambda p: p + 1),
            lambda p: fw.optimizer.SGD(parameters=[p]).step(),
        ],
    )
    def test_every_kind_of_read(self, read):
        p = fw.create_parameter([2], "float32")
        p.sum().backward()
        p.detach().zero_()
        assert (p.shape, p.dtype, p.stop_gradient, len(p)) == ([2], fw.float32, False, 2)
        with warns_of_lost_write():
            read(p)
        assert type(p) is type(fw.create_parameter([2], "float32"))

    @pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
    def test_a_source_that_is_overwritten_whole_does_not_warn(self, write):
        x = grid()
        changed = x.detach().add_(1)
        changed.add_(1)
        if write is WRITES["method"]:
            x.zero_()
        write(x, changed)
        assert_array_equal(x, grid() + 2)

    def test_a_layer_that_is_loaded_does_not_warn(self):
        layer = fw.nn.Linear(1, 1)
        layer.set_state_dict({k: v.detach().fill_(2) for k, v in layer.state_dict().items()})
        assert layer(fw.ones([1])).item() == 4

    def test_a_warning_that_is_an_error_loses_nothing(self):
        x = grid()
        x.T.zero_()
        with pytest.raises(UserWarning):
            x.add_(1)
        assert_array_equal(x, grid())

    def test_a_write_in_a_compiled_function(self):
        captured = grid()

        @compiled
        def function(x):
            x.detach().add_(1)
            captured.T.add_(1)

        for _ in range(2):
            x = grid()
            function(x)
            for source in (x, captured):
                with warns_of_lost_write():
                    assert_array_equal(source.numpy(), grid())

    @pytest.mark.parametrize("expression", ["x.T", "x[0]"])
    def test_a_view_that_a_compiled_function_is_given(self, expression):
        x = grid()
        compiled(lambda v: v.requires_grad_() * 2)(take(expression, x))
        compiled(lambda v: v.add_(1))(take(expression, x))
        with warns_of_lost_write():
            assert_array_equal(x.numpy(), grid())

    def test_a_loop_warns_once(self):
        x = grid()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            for _ in range(5):
                x.detach().add_(1)
        assert len(caught) == 1


class TestData:
    @pytest.mark.parametrize(
        ("edit", "expected"),
        [
            ("data.clip_(-5, 5)", [0.5, 1]),
            ("data.add_(data)", [1, 2]),
            ("data[0] = 7", [7, 1]),
            ("data[0] += 1", [1.5, 1]),
            ("data[:][1:] -= 1", [0.5, 0]),
            ("data[[1]] *= 3", [0.5, 3]),
            ("data[1:].zero_()", [0.5, 0]),
            ("data.requires_grad_()", [0.5, 1]),
            ("fw.assign(fw.ones([2]), data)", [1, 1]),
            ("data.overwrite(fw.ones([2]).value)", [1, 1]),
            ("compiled(lambda d: d.scale_(4))(data)", [2, 4]),
            ("compiled(data.scale_)(4)", [2, 4]),
        ],
    )
    def test_data_kept_from_before_a_step(self, edit, expected):
        p = leaf()
        data = p.data
        step(p)
        assert data.tolist() == [1, 2]
        exec(edit, {"fw": fw, "compiled": compiled, "data": data})
        assert p.tolist() == expected and p.is_leaf and not p.stop_gradient

    def test_a_branch_that_is_not_taken_leaves_the_step(self):
        p = leaf()
        data = p.data
        step(p)

        def clear():
            data.zero_()

        branch = compiled(lambda flag: fw.static.nn.cond(flag, clear, lambda: None))
        branch(fw.to_tensor(False))
        assert p.tolist() == [0.5, 1]
        branch(fw.to_tensor(True))
        assert p.tolist() == [0, 0]

    def test_a_result_keeps_its_history(self):
        x = leaf()
        h = 2 * x
        h.data.clip_(max=3)
        (h * h).sum().backward()
        assert x.grad.tolist() == [8, 12]


def test_a_part_keeps_the_bounds_that_it_was_taken_with():
    x = fw.zeros([3])
    start = fw.to_tensor(0)
    part = x[start:1]
    start.add_(2)
    part.fill_(5)
    assert x.tolist() == [5, 0, 0]


@pytest.mark.parametrize("expression", ["x.detach()", "x.data", "x[0].detach()", "x.T.detach()"])
def test_a_detached_view_keeps_neither_its_source_nor_the_tape(expression):
    saved = fw.exp(grid().requires_grad_())
    x = saved * saved
    alive = [weakref.ref(x), weakref.ref(saved.value.inner)]
    view = take(expression, x)
    gc.disable()
    try:
        del x, saved
        assert [reference() for reference in alive] == [None, None]
    finally:
        gc.enable()
    assert not view.zero_().any()


@pytest.mark.usefixtures("paddle")
def test_detaching_again_and_again_builds_no_chain():
    first = x = fw.zeros([1])
    for _ in range(50):
        x = x.detach().add_(1)
    assert len(list(recorded_links(link_of(x)))) <= 3 and first.item() == 50


def test_functional_call_updates_a_buffer_that_is_given_as_data():
    running = fw.zeros([1])
    batch = fw.to_tensor([[9.0], [11.0]])
    fw.func.functional_call(fw.nn.BatchNorm1D(1, momentum=0.5), {"_mean": running.data}, batch)
    assert running.tolist() == [5]


def test_a_loop_that_transposes_and_changes_a_tensor_keeps_a_short_chain_of_links():
    x = fw.zeros([2, 3])
    for _ in range(51):
        x = x.T
        x.add_(fw.ones([]))
    assert len(list(recorded_links(link_of(x)))) < 10
    assert (x.strides, x.is_contiguous(), x.tolist()) == ([1, 3], False, [[51, 51]] * 3)
