import contextlib
import copy
import io
import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import framework as fw
import prim
from framework import static, storage
from framework.static import InputSpec
from framework.storage import container
from prim.families import Elementwise

X = np.linspace(-1, 1, 10, dtype="float32").reshape(5, 2)


class Field(fw.nn.Layer):
    """A network and its second derivative."""

    def __init__(self):
        super().__init__()
        self.net = fw.nn.Sequential(fw.nn.Linear(2, 4), fw.nn.GELU(), fw.nn.Linear(4, 1))

    def forward(self, x):
        u = self.net(x)
        (slope,) = fw.grad(u, x, create_graph=True)
        (curvature,) = fw.grad(slope[:, :1], x, create_graph=True)
        return {"u": u - u.mean(), "curvature": curvature}


def variable(array):
    return fw.to_tensor(array, stop_gradient=False)


def stored(function, specs):
    fw.jit.save(function, buffer := io.BytesIO(), specs)
    return buffer.getvalue()


def reloaded(function, specs):
    return fw.jit.load(io.BytesIO(stored(function, specs)))


def test_a_layer_with_derivatives_runs_for_any_batch(tmp_path):
    field = Field()
    fw.jit.save(field, tmp_path / "modèle 1", [InputSpec([None, 2])])
    back = fw.jit.load(tmp_path / "modèle 1")
    program, feeds, fetches = static.load_inference_model(tmp_path / "modèle 1.pgmodel")
    assert (feeds, field.training) == (["x"], True)
    for rows in (X[:1], X):
        expected, got = field(variable(rows)), back(fw.to_tensor(rows))
        for key, fetched in zip(
            expected, static.Executor().run(program, {"x": rows}, fetches), strict=True
        ):
            assert_allclose(got[key].numpy(), expected[key].numpy(), atol=1e-6)
            assert_allclose(fetched, expected[key].numpy(), atol=1e-6)


def test_a_loaded_layer_trains_inside_another():
    field = Field()
    back = reloaded(field, [InputSpec([None, 2])])
    assert list(back.state_dict()) == list(field.state_dict())
    for layer in (field, outer := fw.nn.Sequential(back)):
        (layer(variable(X))["curvature"] ** 2).sum().backward()
    assert_allclose(
        outer.parameters()[0].grad.numpy(), field.parameters()[0].grad.numpy(), atol=1e-5
    )
    twin = copy.deepcopy(back)
    back.set_state_dict({key: 0 * value for key, value in field.state_dict().items()})
    assert not back(X)["curvature"].numpy().any()
    assert_allclose(twin(X)["u"].numpy(), field(variable(X))["u"].numpy(), atol=1e-6)


def test_a_stored_gradient_stays_partial_under_any_caller():
    back = reloaded(
        lambda a, b: fw.grad(a * a * b, a, create_graph=True)[0], [InputSpec([None])] * 2
    )
    x = variable([3.0])
    assert back(x, x).item() == fw.jit.to_static(lambda x: back(x, x))(x).item() == 18
    assert fw.func.grad(lambda x: back(x, x).sum())(x).item() == 12
    assert fw.jit.to_static(fw.func.vmap(lambda x: back(x, x)))(x.reshape([1, 1])).item() == 18


def test_arguments_are_checked():
    back = reloaded(
        lambda x, index, scale: x[index] * scale, [InputSpec([None, 2]), np.array([0]), 2.0]
    )
    assert back(X.astype("float64"), fw.to_tensor([4])).tolist() == (2 * X[4:]).tolist()
    with pytest.raises(ValueError, match=r"'x'.*\[None, 2\].*\[2, 5\]"):
        back(X.T, np.array([0]))
    with pytest.raises(TypeError, match=r"'index'.*float"):
        back(X, np.array([0.5]))
    with pytest.raises(TypeError, match=r"\['x', 'index'\]"):
        back(X)
    with pytest.raises(TypeError, match="input_spec"):
        stored(fw.sin, None)


def test_paddles_options_choose_results_and_inputs(tmp_path):
    def function(x, y):
        return x + 1, {"product": x * y, "square": x * x}

    def reload(**options):
        fw.jit.save(function, tmp_path / "model", [X, X], **options)
        return fw.jit.load(tmp_path / "model")

    assert_allclose(reload(skip_prune_program=True)(X, 2 * X)[1]["product"], 2 * X * X)
    assert_allclose(reload(output_spec=[1])(X, 2 * X), 2 * X * X)
    square, successor = reload(output_spec=[2, 0], input_names_after_prune=["x"])(X)
    assert_allclose([square, successor], [X * X, X + 1])
    for options, cause in [
        ({"input_names_after_prune": ["x"]}, "also depend on the inputs"),
        ({"input_names_after_prune": ["z"]}, "no input is named 'z'"),
        ({"output_spec": [3]}, "among the 3 results"),
        ({"skip_forward": True}, "nothing to store"),
    ]:
        with pytest.raises(ValueError, match=cause):
            reload(**options)


def test_the_latest_call_serves_as_the_spec():
    class Scaled(fw.nn.Layer):
        @fw.jit.to_static
        def forward(self, x, factor=1):
            return x * factor

    layer = Scaled()
    with pytest.raises(TypeError, match="give input_spec"):
        stored(layer, None)
    layer(fw.to_tensor(X), factor=3)
    assert_allclose(reloaded(layer, None)(X[:2]), 3 * X[:2])

    centred = fw.jit.to_static(lambda x: x - sum(x[k] for k in range(len(x))) / len(x))
    centred(X)
    loaded = reloaded(centred, None)
    assert_allclose(loaded(X), X - X.mean(0), atol=1e-6)
    with pytest.raises(ValueError, match="was given shape"):
        loaded(X[:2])


def test_a_spec_gains_and_loses_a_batch_axis():
    spec = InputSpec([3])
    assert spec.batch(None).shape == (-1, 3) and spec.batch([4]).shape == (4, -1, 3)
    assert spec.unbatch() is spec and spec.shape == (-1, 3)


def test_the_spec_of_to_static_serves_and_draws_stay_random():
    function = fw.jit.to_static(lambda x: x + fw.rand(x.shape), input_spec=[InputSpec([None, 2])])
    back, draws = reloaded(function, None), []
    for run in (function, back):
        fw.seed(1)
        draws.append([run(fw.to_tensor(X)).tolist() for _ in range(2)])
    assert draws[0] == draws[1]
    assert draws[0][0] != draws[0][1]


def test_an_inference_model_leaves_training_behind(tmp_path):
    exe, prefix = static.Executor(), tmp_path / "model"
    with static.program_guard(main := static.Program(), startup := static.Program()):
        x, label = static.data("x", [None, 2]), static.data("label", [None, 1])
        x.stop_gradient = False
        layer = fw.nn.Linear(2, 1)
        loss = ((layer(x) - label) ** 2).mean()
        fw.optimizer.SGD(0.1).minimize(loss)
        y = layer(x)
        (slope,) = static.gradients(y, x)
    with pytest.raises(RuntimeError, match="startup"):
        static.save_inference_model(prefix, [x], [y], exe)
    exe.run(startup)
    exe.run(main, {"x": X, "label": X[:, :1]})
    with pytest.raises(ValueError, match=r"\['label'\]"):
        static.save_inference_model(prefix, [x], [loss], exe)
    static.save_inference_model(prefix, [x], [y, slope], exe, program=main)
    program, feeds, fetches = static.load_inference_model(prefix, exe)
    for _ in range(2):
        values, slopes = exe.run(program, {feeds[0]: X}, fetches)
        assert_allclose(values, X @ layer.weight.numpy() + layer.bias.numpy(), atol=1e-6)
        assert_allclose(slopes, np.tile(layer.weight.numpy().T, (5, 1)))


class StraightThrough(fw.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return fw.floor(x)

    @staticmethod
    def backward(ctx, g):
        return 3 * g


def with_bodies(x):
    y = static.nn.cond(x.sum() > 0, lambda: fw.sin(x), lambda: StraightThrough.apply(x))
    total, steps = fw.func.scan(
        lambda carry, row: (fw.tanh(carry + row), carry * row), fw.ones([2]), y
    )
    (grown,) = static.nn.while_loop(
        lambda z: z.abs().sum() < 9, lambda z: [2 * z], [total], max_iterations=20
    )
    return grown.sum() + fw.recompute(fw.exp, steps).sum() + x[x > 0].mean()


def test_branches_loops_and_custom_derivatives_are_stored():
    back = reloaded(with_bodies, [InputSpec([None, 2])])
    for rows in (X + 0.5, X[:4]):
        x = variable(rows)
        got, expected = ([y := run(x), *fw.grad(y, x)] for run in (back, with_bodies))
        for a, b in zip(got, expected, strict=True):
            assert_allclose(a.numpy(), b.numpy(), rtol=1e-4, atol=1e-5)


def test_a_body_is_verified_against_its_operands():
    def edit(manifest):
        (node,) = [node for node in manifest["graph"]["graph"]["nodes"] if node[0] == "cond"]
        node[1].append(0)

    with pytest.raises(storage.CorruptFileError, match="does not fit"):
        fw.jit.load(with_manifest(stored(with_bodies, [X]), edit))


def test_the_wrong_loader_names_the_right_one():
    with pytest.raises(storage.ForeignFileError, match=r"fw\.jit\.load"):
        fw.load(io.BytesIO(stored(fw.sin, [X])))
    fw.save({}, buffer := io.BytesIO())
    with pytest.raises(storage.ForeignFileError, match=r"fw\.load"):
        fw.jit.load(io.BytesIO(buffer.getvalue()))


def test_an_op_that_is_python_code_is_refused():
    with pytest.raises(TypeError, match=r"'private'.*test_saved_models.*cannot be stored"):
        stored(Elementwise("private", doc="", kernel=np.sin, partials=[None]), [X])


@pytest.mark.parametrize(
    "name", [name for name, op in vars(prim).items() if prim.ops().get(name) is op]
)
def test_every_op_is_stored(name):
    op = prim.ops()[name]
    for sample in op.samples:
        arrays = sample.draw(np.random.default_rng(0))
        program, feeds, fetches = static.load_inference_model(
            io.BytesIO(
                stored(
                    lambda *xs, attrs=sample.attrs: fw.tree.map(fw.to_tensor, op(*xs, **attrs)),
                    arrays,
                )
            )
        )
        results = static.Executor(compile=False).run(
            program, dict(zip(feeds, arrays, strict=True)), fetches
        )
        expected = op(*arrays, **sample.attrs)
        for got, wanted in zip(results, expected if op.multiple else [expected], strict=True):
            assert_allclose(got, wanted, atol=1e-12, strict=True)


def with_manifest(content, edit):
    """Edit a file's manifest and mend its checksum, so that only verification can object."""
    arrays, text = container.read(io.BytesIO(content), "model")
    manifest = json.loads(text)
    edit(manifest)
    container.write(buffer := io.BytesIO(), "model", manifest, arrays)
    return io.BytesIO(buffer.getvalue())


@pytest.mark.parametrize(
    ("node", "error"),
    [
        (["exp2000", [0], {}, [["float32", 5, 2]]], "'exp2000'.*not registered"),
        (["sin", [1], {}, [["float32", 5, 2]]], "corrupt"),
        (["sin", [0], {"out": 1}, [["float32", 5, 2]]], "stray"),
        (["sin", [0], {}, [["float32", 50, 2]]], "type recorded"),
        (["matmul", [0, 0], {}, [["float32", 5, 2]]], "2 columns"),
        (
            ["reshape", [0], {"shape": {"tuple": [-5, -2]}}, [["float32", -5, -2]]],
            "cannot have shape",
        ),
        (["concat", [0], {"axis": 7}, [["float32", 5, 2]]], "cannot have axis"),
        (
            ["iota", [], {"size": {"size": [[1, 9]]}, "dtype": {"dtype": "int64"}}, [["int64", 1]]],
            "no input defines",
        ),
    ],
)
def test_a_graph_is_verified(node, error):
    def edit(manifest):
        manifest["graph"]["graph"].update(nodes=[node], outputs=[1])

    with pytest.raises(storage.StorageError, match=error):
        fw.jit.load(with_manifest(stored(fw.sin, [X]), edit))


def places(item):
    for key in (
        range(len(item)) if isinstance(item, list) else item if isinstance(item, dict) else ()
    ):
        yield item, key
        yield from places(item[key])


def test_a_mutated_manifest_is_refused_or_is_a_sound_model():
    content, rng, refused = stored(Field(), [InputSpec([None, 2])]), random.Random(0), 0

    def mutate(manifest):
        holder, key = rng.choice(list(places(manifest)))
        holder[key] = rng.choice(
            [-1, 0, 1, 3, 2**40, 0.5, None, True, "add", "int64", [], {}, {"tuple": []}]
        )

    for _ in range(300):
        try:
            program, feeds, fetches = static.load_inference_model(with_manifest(content, mutate))
        except storage.StorageError:
            refused += 1
        else:
            # What is left may be a model for one batch size alone.
            with contextlib.suppress(prim.ShapeError):
                results = static.Executor().run(program, {feeds[0]: X}, fetches)
                assert [result.dtype for result in results] == [fetch.dtype for fetch in fetches]
    assert 200 < refused < 300


def test_a_loaded_model_says_that_it_cannot_change_its_dtype(tmp_path):
    fw.jit.save(fw.nn.Linear(2, 1), tmp_path / "net", [InputSpec([None, 2])])
    with pytest.raises(
        prim.errors.DTypeError, match="'weight' was converted from float32 to float64"
    ):
        fw.jit.load(tmp_path / "net").double()(X)
