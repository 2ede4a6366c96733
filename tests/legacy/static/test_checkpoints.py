import numpy as np
import pytest
from numpy.testing import assert_array_equal

import framework as fw
from framework import static, storage
from prim.errors import ShapeError

FEED = {"x": np.linspace(-1, 1, 12, dtype="float32").reshape(6, 2)}


class Model:
    """A network with running statistics, and its optimizer."""

    def __init__(self, optimizer=fw.optimizer.Adam, width=3, initialise=True):
        self.main, startup = static.Program(), static.Program()
        with static.program_guard(self.main, startup):
            hidden = static.nn.fc(static.data("x", [None, 2]), width, weight_attr="first")
            self.loss = (static.nn.fc(fw.nn.BatchNorm1D(width)(hidden).tanh(), 1) ** 2).mean()
            if optimizer is not None:
                optimizer(0.1).minimize(self.loss)
        if initialise:
            static.Executor().run(startup)

    def losses(self, steps, program=None):
        exe = static.Executor(compile=False)
        return [exe.run(program or self.main, FEED, self.loss)[0] for _ in range(steps)]

    def arrays(self):
        return [tensor.numpy() for tensor in self.main.state_dict().values()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run" / "model"


@pytest.fixture
def saved(path):
    model = Model()
    model.losses(3)
    static.save(model.main, path)
    return model


def test_training_goes_on_exactly(saved, path):
    expected = saved.losses(3)
    static.load(saved.main, path, static.Executor())
    assert saved.losses(3) == expected
    rebuilt = Model(initialise=False)
    static.load(rebuilt.main, path)
    assert rebuilt.losses(3) == expected
    assert [file.name for file in path.parent.iterdir()] == ["model.pdparams"]


@pytest.mark.parametrize("optimizer", [None, fw.optimizer.Adam])
def test_a_program_for_inference_takes_the_parameters(saved, path, optimizer):
    rebuilt = Model(optimizer, initialise=False)
    test = rebuilt.main.clone(for_test=True)
    static.load(test, path)
    assert rebuilt.losses(1, test) == saved.losses(1, saved.main.clone(for_test=True))


def test_a_file_that_does_not_fit_changes_nothing(saved, path):
    for other, error, cause in [
        (Model(width=4), ShapeError, "in the Program but"),
        (Model(fw.optimizer.Momentum), ValueError, "the file lacks .*velocity"),
    ]:
        before = other.arrays()
        with pytest.raises(error, match=cause):
            static.load(other.main, path)
        assert all(map(np.array_equal, other.arrays(), before))


def test_var_list_loads_a_part(saved, path):
    other = Model(fw.optimizer.Momentum)
    first, *rest = other.main.all_parameters()
    last_weight = rest[-2].numpy()
    static.load(other.main, path, var_list=[first])
    assert_array_equal(first, saved.main.var("first"))
    assert_array_equal(rest[-2], last_weight)
    with pytest.raises(ValueError, match="not the Program's"):
        static.load(other.main, path, var_list=[saved.main.var("first")])


def test_the_state_as_arrays(saved, path):
    state = static.load_program_state(path)
    parameters = saved.main.all_parameters()
    assert list(saved.main.state_dict("param")) == [p.name for p in parameters]
    assert state.keys() == {*saved.main.state_dict("param"), *saved.main.state_dict("opt")}
    assert list(static.load_program_state(path, parameters[:1])) == ["first"]
    rebuilt = Model(initialise=False)
    static.set_program_state(rebuilt.main, state)
    assert rebuilt.losses(2) == saved.losses(2)
    with pytest.warns(UserWarning, match=r"no use for \['other'\]"):
        static.set_program_state(saved.main, {"first": np.ones((2, 3)), "other": np.ones(1)})
    assert_array_equal(parameters[0], np.ones((2, 3)))


def test_a_tensor_without_a_name_is_stored_if_it_is_updated(path):
    count = fw.zeros([1])
    with static.program_guard(main := static.Program()):
        count.add_(fw.ones([1]))
        static.Executor().run(main)
        static.save(main, path)
        static.Executor().run(main)
        static.load(main, path)
    assert count.tolist() == [1]


def test_bad_arguments(path):
    with pytest.raises(RuntimeError, match="Run the startup Program"):
        static.save(Model(initialise=False).main, path)
    with pytest.raises(TypeError, match=r"expected a .*Program"):
        static.save(path, static.Program())
    with pytest.raises(FileNotFoundError):
        static.load(static.Program(), path)
    fw.save([1, 2], f"{path}.pdparams")
    with pytest.raises(storage.ForeignFileError, match="tensors by name"):
        static.load(static.Program(), path)
