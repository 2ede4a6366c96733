import numpy as np
import pytest

import framework as fw


@pytest.fixture(params=["eager", "compiled"])
def call(request):
    def call(function, *arrays):
        if request.param == "compiled":
            function = fw.jit.to_static(function, full_graph=True)
        return fw.tree.map(np.asarray, function(*fw.tree.map(fw.to_tensor, arrays)))

    return call
