"""Convolution and pooling, against SciPy and plain loops."""

import numpy as np
import pytest
from scipy.signal import correlate

import framework as fw
from framework import nn
from framework.nn import functional as F


def draw(*shape):
    return np.random.default_rng(sum(shape)).normal(size=shape)


def reference_conv(x, weight, stride, pairs, dilation, groups):
    x = np.pad(x, [(0, 0), (0, 0), *pairs])
    spread = np.zeros((*weight.shape[:2], *((k - 1) * dilation + 1 for k in weight.shape[2:])))
    spread[..., *[slice(None, None, dilation)] * len(pairs)] = weight
    sources = np.split(x, groups, axis=1)
    maps = [
        correlate(sources[k * groups // len(spread)], kernel[None], "valid")
        for k, kernel in enumerate(spread)
    ]
    return np.concatenate(maps, axis=1)[..., *[slice(None, None, stride)] * len(pairs)]


GEOMETRIES = [
    (1, 0, [(0, 0), (0, 0)], 1, 1),
    (2, [1, 2], [(1, 1), (2, 2)], 1, 2),
    (3, [1, 0, 2, 1], [(1, 0), (2, 1)], 2, 1),
    (1, "same", [(1, 1), (0, 1)], 1, 4),
    (2, [[0, 0], [0, 0], [0, 3], [1, 0]], [(0, 3), (1, 0)], 1, 1),
]


@pytest.mark.parametrize(("stride", "padding", "pairs", "dilation", "groups"), GEOMETRIES)
def test_conv2d_and_its_transpose(stride, padding, pairs, dilation, groups):
    x, weight, bias = draw(2, 4, 7, 6), draw(8, 4 // groups, 3, 2), draw(8)
    expected = reference_conv(x, weight, stride, pairs, dilation, groups)
    result = F.conv2d(x, weight, bias, stride, padding, dilation, groups)
    np.testing.assert_allclose(result, expected + bias[:, None, None], atol=1e-12)
    y = draw(*expected.shape)
    back = F.conv2d_transpose(
        y, weight, None, stride, padding, dilation=dilation, groups=groups, output_size=[7, 6]
    )
    assert np.vdot(back, x) == pytest.approx(np.vdot(y, expected))


def test_conv1d_with_channels_last():
    x, weight = draw(2, 3, 9), draw(4, 3, 3)
    result = F.conv1d(x.transpose(0, 2, 1), weight, stride=2, padding=[1, 2], data_format="NLC")
    np.testing.assert_allclose(
        result.transpose([0, 2, 1]), reference_conv(x, weight, 2, [(1, 2)], 1, 1), atol=1e-12
    )
    spread = F.conv1d_transpose([[[1.0, 2.0]]], [[[1.0, 10.0, 100.0]]], stride=2, output_padding=1)
    assert spread.tolist() == [[[1, 10, 102, 20, 200, 0]]]


@pytest.mark.parametrize(
    ("mode", "numpy_mode"), [("reflect", "reflect"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_padding_modes(mode, numpy_mode):
    layer, x = (
        nn.Conv2D(2, 3, 3, padding=[1, 2], padding_mode=mode).astype("float64"),
        draw(1, 2, 4, 5),
    )
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (2, 2)], numpy_mode)
    expected = reference_conv(padded, layer.weight.numpy(), 1, [(0, 0)] * 2, 1, 1)
    np.testing.assert_allclose(layer(fw.to_tensor(x)), expected, atol=1e-12)


@pytest.mark.parametrize("size", [6, 7])
@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize(
    ("window", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (2, 2, 1), (2, 3, 0), (3, 1, 1)]
)
def test_pooling(window, stride, padding, ceil_mode, size):
    x = draw(2, 2, size) - 3
    count = int((np.ceil if ceil_mode else np.floor)((size + 2 * padding - window) / stride)) + 1
    starts = [start for start in range(-padding, count * stride - padding, stride) if start < size]
    pieces = [x[..., max(start, 0) : start + window] for start in starts]
    largest, positions = F.max_pool1d(x, window, stride, padding, True, ceil_mode)
    np.testing.assert_array_equal(largest, np.stack([piece.max(-1) for piece in pieces], -1))
    np.testing.assert_array_equal(np.take_along_axis(x, positions.numpy(), -1), largest)
    means = np.stack([piece.mean(-1) for piece in pieces], -1)
    np.testing.assert_allclose(F.avg_pool1d(x, window, stride, padding, True, ceil_mode), means)
    spans = [min(start + window, size + padding) - start for start in starts]
    totals = np.stack([piece.sum(-1) for piece in pieces], -1)
    np.testing.assert_allclose(
        F.avg_pool1d(x, window, stride, padding, False, ceil_mode), totals / spans
    )


def test_pooling_of_images():
    x = draw(2, 3, 4, 6)
    blocks = x.reshape(2, 3, 2, 2, 2, 3)
    np.testing.assert_array_equal(nn.MaxPool2D([2, 3])(x), blocks.max((3, 5)))
    np.testing.assert_allclose(nn.AvgPool2D([2, 3], divisor_override=1)(x), blocks.sum((3, 5)))
    bins = [x[..., 0:2, :], x[..., 1:3, :], x[..., 2:4, :]]
    np.testing.assert_allclose(
        nn.AdaptiveAvgPool2D([3, None])(x), np.stack([b.mean(2) for b in bins], 2)
    )
    np.testing.assert_array_equal(
        nn.AdaptiveMaxPool2D([3, 1])(x)[..., 0], np.stack([b.max((2, 3)) for b in bins], 2)
    )


def test_unknown_batch_and_image_sizes():
    layers = (
        nn.Conv2D(2, 4, 3, 2, 1, groups=2),
        nn.MaxPool2D(2, ceil_mode=True),
        nn.Conv2DTranspose(4, 2, 3, 2),
    )
    net = nn.Sequential(
        *layers, nn.AvgPool2D(3, 2, 1), nn.GroupNorm(1, 2), nn.Tanh(), nn.AdaptiveAvgPool2D(1)
    )
    net.astype("float64")
    program = fw.static.Program()
    with fw.static.program_guard(program):
        data = fw.static.data("x", [None, 2, None, None], "float64")
        data.stop_gradient = False
        fetches = [net(data), *fw.static.gradients(net(data), data)]
    for shape in [(1, 2, 5, 8), (3, 2, 9, 6)]:
        x = fw.to_tensor(draw(*shape), stop_gradient=False)
        results = fw.static.Executor().run(program, {"x": x.numpy()}, fetches)
        for result, expected in zip(results, [net(x), *fw.grad(net(x), x)], strict=True):
            np.testing.assert_allclose(result, expected, atol=1e-12)


def test_an_empty_batch():
    x = fw.to_tensor(np.zeros((0, 2, 4, 4), "float32"), stop_gradient=False)
    y = nn.Sequential(nn.Conv2D(2, 3, 3, padding=1), nn.BatchNorm2D(3), nn.MaxPool2D(2))(x)
    assert y.shape == [0, 3, 2, 2] and fw.grad(y, x)[0].shape == x.shape


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.conv2d(x, draw(2, 2, 3, 3)), "input of 3 channels"),
        (lambda x: F.conv2d(x, draw(2, 3, 5, 5)), "does not fit"),
        (lambda x: F.conv2d(x[0], draw(2, 3, 3, 3)), "4 dimensions"),
        (lambda x: F.conv2d(x, draw(2, 3, 3, 3), draw(3)), "bias has shape"),
        (lambda x: F.conv2d(x, draw(2, 3, 3, 3), stride=0), "stride"),
        (lambda x: F.conv2d(x, draw(2, 3, 3, 3), padding=-1), "padding"),
        (lambda x: F.conv2d_transpose(x, draw(3, 2, 3, 3), output_size=[9, 9]), "impossible"),
        (lambda x: F.max_pool2d(x, 2, padding=2), "nothing but padding"),
        (lambda x: F.avg_pool2d(x, 2, data_format="CHW"), "data_format"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(draw(1, 3, 4, 4))
