import pytest

import framework as fw
from framework import nn


def test_each_call_has_a_row_and_each_parameter_counts_once(capsys):
    shared = nn.Linear(4, 4)
    net = nn.Sequential(nn.Embedding(5, 4), shared, shared)
    net[0].weight.stop_gradient = True
    counts = fw.summary(net, (None, 3), "int64")
    assert counts == {"total_params": 40, "trainable_params": 20}
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert rows[2:6] == [
        "0 (Embedding) [1, 3] [1, 3, 4] 20",
        "1 (Linear) [1, 3, 4] [1, 3, 4] 20",
        "1 (Linear) [1, 3, 4] [1, 3, 4] 20",
        "Sequential [1, 3] [1, 3, 4] 40",
    ]


def test_several_inputs_and_given_ones():
    bilinear = nn.Bilinear(2, 3, 4).double()
    specs = [(5, 2), fw.static.InputSpec([5, 3], "float64")]
    assert fw.summary(bilinear, specs)["total_params"] == 28
    assert fw.summary(nn.LSTM(2, 3), input=fw.ones([1, 4, 2]))["total_params"] == 84
    with pytest.raises(ValueError, match="input_size or an input"):
        fw.summary(bilinear)


def test_the_network_is_left_as_it_was_even_after_an_error():
    net = nn.Sequential(nn.BatchNorm1D(2), nn.Dropout().eval(), nn.Linear(2, 2))
    fw.summary(net, input=fw.ones([3, 2]))
    with pytest.raises(ValueError, match="3"):
        fw.summary(net, (1, 3))
    assert [layer.training for layer in net] == [True, False, True]
    assert net[0]._mean.tolist() == [0, 0] and not net[2]._forward_post_hooks
