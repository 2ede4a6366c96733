import numpy as np
import pytest

import framework as fw


def test_several_inputs_are_flattened_multiplied_and_summed():
    main, startup, random = fw.static.Program(), fw.static.Program(), np.random.default_rng(0)
    with fw.static.program_guard(main, startup):
        inputs = [
            fw.static.data("a", [None, 2, 3], "float64"),
            fw.static.data("b", [None, 4], "float64"),
        ]
        y = fw.static.nn.fc(inputs, 5, bias_attr=fw.nn.initializer.Constant(0.5), activation="tanh")
    fw.static.Executor().run(startup)
    a, b = random.normal(size=(7, 2, 3)), random.normal(size=(7, 4))
    for_a, for_b, _ = (parameter.numpy() for parameter in main.all_parameters())
    (result,) = fw.static.Executor().run(main, {"a": a, "b": b}, [y])
    np.testing.assert_allclose(result, np.tanh(a.reshape(7, 6) @ for_a + b @ for_b + 0.5))


def test_it_needs_a_program_and_a_known_width():
    with pytest.raises(RuntimeError, match="no Program"):
        fw.static.nn.fc(fw.ones([1, 2]), 3)
    with fw.static.program_guard(fw.static.Program(), fw.static.Program()):
        x = fw.static.data("x", [None, None, 2])
        assert fw.static.nn.fc(x, 3, num_flatten_dims=-1, bias_attr=False).shape[1:] == [-1, 3]
        with pytest.raises(ValueError, match="features of known size"):
            fw.static.nn.fc(x, 3)
