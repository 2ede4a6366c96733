import pytest

import framework as fw


@pytest.mark.parametrize("wrap", [lambda f: f, fw.jit.to_static])
def test_a_number_outside_the_range_of_an_integer_dtype(wrap):
    results = wrap(lambda x: (x > -1, x == 256, fw.less_than(300, x)))(
        fw.to_tensor([0, 255], "uint8")
    )
    assert [result.tolist() for result in results] == [[True, True], [False, False], [False, False]]
