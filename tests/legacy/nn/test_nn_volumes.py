"""3-D convolution and pooling, unpooling and patches, against SciPy and plain loops."""

import itertools

import numpy as np
import pytest

import framework as fw
from framework import nn
from framework.nn import functional as F
from tests.legacy.nn.test_nn_windows import draw, reference_conv


@pytest.mark.parametrize(
    ("stride", "padding", "pairs", "dilation", "groups"),
    [
        (1, "same", [(0, 1), (1, 1), (0, 1)], 1, 1),
        (2, [1, 0, 2], [(1, 1), (0, 0), (2, 2)], 1, 2),
        (3, [1, 0, 0, 2, 1, 1], [(1, 0), (0, 2), (1, 1)], 2, 4),
    ],
)
def test_conv3d_and_its_transpose(stride, padding, pairs, dilation, groups):
    x = draw(2, 4, 5, 6, 4)
    layer = nn.Conv3D(4, 8, [2, 3, 2], stride, padding, dilation, groups, dtype="float64")
    expected = reference_conv(x, layer.weight.numpy(), stride, pairs, dilation, groups)
    np.testing.assert_allclose(layer(x), expected, atol=1e-12)
    transposed = nn.Conv3DTranspose(8, 4, [2, 3, 2], stride, padding, 0, dilation, groups).double()
    transposed.weight.set_value(layer.weight)
    y = draw(*expected.shape)
    assert np.vdot(transposed(y, [5, 6, 4]), x) == pytest.approx(np.vdot(y, expected))


def test_pooling_of_volumes():
    x = draw(2, 3, 4, 6, 2)
    blocks = x.reshape(2, 3, 2, 2, 2, 3, 1, 2)
    within = (3, 5, 7)
    largest, positions = nn.MaxPool3D([2, 3, 2], return_mask=True)(x)
    np.testing.assert_array_equal(largest, blocks.max(within))
    assert positions.dtype == fw.int32
    restored = nn.MaxUnPool3D([2, 3, 2])(largest, positions)
    expected = np.where(blocks == blocks.max(within, keepdims=True), blocks, 0)
    np.testing.assert_array_equal(restored, expected.reshape(x.shape))
    means = nn.AvgPool3D([2, 3, 2], data_format="NDHWC")(np.moveaxis(x, 1, -1))
    np.testing.assert_allclose(np.moveaxis(means.numpy(), -1, 1), blocks.mean(within))


def test_unpooling_overlapping_windows_keeps_each_element_once():
    x = fw.to_tensor([[[1.0, 9.0, 2.0, 3.0, 0.0, 4.0]]], stop_gradient=False)
    restored = F.max_unpool1d(*F.max_pool1d(x, 3, 2, 1, True), 3, 2, 1, output_size=[6])
    assert restored.tolist() == [[[0, 9, 0, 0, 0, 4]]]
    assert fw.grad(restored, x)[0].tolist() == [[[0, 1, 0, 0, 0, 1]]]


@pytest.mark.parametrize("counts", [(2, 3, 1), (3, 4, 5)])
def test_adaptive_pooling_of_volumes(counts):
    # Rounded, so that bins have ties.
    x = draw(1, 1, 4, 6, 3).round()
    numbers = np.arange(x.size).reshape(x.shape[2:])
    means = nn.AdaptiveAvgPool3D(counts)(x).numpy()[0, 0]
    largest, positions = (y.numpy()[0, 0] for y in nn.AdaptiveMaxPool3D(counts, True)(x))
    for index in np.ndindex(*counts):
        box = tuple(
            slice(i * size // count, -(-(i + 1) * size // count))
            for i, size, count in zip(index, numbers.shape, counts, strict=True)
        )
        inside = x[0, 0][box]
        assert means[index] == pytest.approx(inside.mean())
        assert largest[index] == inside.max()
        assert positions[index] == numbers[box].flat[inside.argmax()]


def test_lp_pooling():
    x = draw(2, 3, 6)
    windows = x.reshape(2, 3, 3, 2)
    np.testing.assert_allclose(nn.LPPool1D(2, 2)(x), np.linalg.norm(windows, axis=-1))
    np.testing.assert_allclose(nn.LPPool2D(1, [1, 2])(x[None])[0], windows.sum(-1))
    np.testing.assert_array_equal(F.lp_pool1d(x, np.inf, 2), windows.max(-1))
    zeros = fw.to_tensor(np.zeros((1, 1, 2)), stop_gradient=False)
    assert fw.grad(F.lp_pool1d(zeros, 2, 2), zeros)[0].tolist() == [[[0, 0]]]


def test_unfold_gives_the_windows_of_a_convolution_and_fold_is_its_transpose():
    x = draw(2, 3, 7, 6)
    weight = draw(4, 3, 3, 2)
    settings = {"kernel_sizes": [3, 2], "strides": 2, "paddings": [1, 0, 2, 3], "dilations": 2}
    patches = nn.Unfold(**settings)(x).numpy()
    expected = reference_conv(x, weight, 2, [(1, 2), (0, 3)], 2, 1)
    np.testing.assert_allclose(weight.reshape(4, -1) @ patches, expected.reshape(2, 4, -1))
    y = draw(*patches.shape)
    assert np.vdot(nn.Fold([7, 6], **settings)(y), x) == pytest.approx(np.vdot(y, patches))
    assert nn.Unfold(2, 3).dilations == nn.Fold(5, 2, 3).dilations == 3


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
def test_shuffles(data_format):
    def apply(layer, factor, x):
        axis = data_format.index("C")
        return np.moveaxis(layer(factor, data_format)(np.moveaxis(x, 1, axis)).numpy(), axis, 1)

    x = np.arange(2 * 8 * 2 * 3).reshape(2, 8, 2, 3)
    spread = apply(nn.PixelShuffle, 2, x)
    for i, j in itertools.product(range(2), repeat=2):
        np.testing.assert_array_equal(spread[..., i::2, j::2], x[:, 2 * i + j :: 4])
    np.testing.assert_array_equal(apply(nn.PixelUnshuffle, 2, spread), x)
    np.testing.assert_array_equal(apply(nn.ChannelShuffle, 2, x), x[:, [0, 4, 1, 5, 2, 6, 3, 7]])


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(
    ("kind", "options", "numpy_options"),
    [
        ("", {"mode": "reflect"}, {"mode": "reflect"}),
        ("Zero", {}, {}),
        ("Constant", {"value": 7}, {"constant_values": 7}),
        ("Reflection", {}, {"mode": "reflect"}),
        ("Replication", {}, {"mode": "edge"}),
        ("Circular", {}, {"mode": "wrap"}),
    ],
)
def test_padding_layers(axes, kind, options, numpy_options):
    layer = getattr(nn, f"{kind}Pad{axes}D")
    x = draw(2, 3, *[4, 5, 6][:axes])
    pairs = [(1, 2), (0, 3), (2, 1)][:axes]
    expected = np.pad(x, [(0, 0), (0, 0), *pairs[::-1]], **numpy_options)
    np.testing.assert_array_equal(layer(np.ravel(pairs), **options)(x), expected)
    last = layer(1, data_format=["NLC", "NHWC", "NDHWC"][axes - 1], **options)
    np.testing.assert_array_equal(
        last(x), np.pad(x, [(0, 0), *[(1, 1)] * axes, (0, 0)], **numpy_options)
    )


def test_unknown_sizes():
    def net(x):
        pooled, positions = F.max_pool2d(nn.ReflectionPad2D(1)(x), 2, return_mask=True)
        y = F.pixel_unshuffle(F.pixel_shuffle(F.max_unpool2d(pooled, positions, 2), 2), 2)
        y = F.fold(F.unfold(F.channel_shuffle(y, 2), 2), y.shape[2:], 2)
        return F.avg_pool3d(F.conv3d(y.unsqueeze(1), draw(2, 1, 2, 2, 2)), 2)

    with fw.static.program_guard(program := fw.static.Program()):
        result = net(fw.static.data("x", [None, 4, None, None], "float64"))
    for x in (draw(1, 4, 4, 6), draw(2, 4, 6, 2)):
        (found,) = fw.static.Executor().run(program, {"x": x}, [result])
        np.testing.assert_allclose(found, net(fw.to_tensor(x)), atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.conv3d(x, draw(2, 3, 1, 1, 1)), "5 dimensions"),
        (lambda x: F.pixel_shuffle(x, 2), "channels must be a multiple of 4"),
        (lambda x: F.pixel_unshuffle(x, 3), "height must be a multiple of 3"),
        (lambda x: F.channel_shuffle(x, 0), "groups"),
        (lambda x: F.unfold(x, 5), "does not fit"),
        (lambda x: F.fold(x[0], 4, 2), "have 9 windows, not 4"),
        (lambda x: F.max_unpool2d(x, np.zeros((1, 3, 4, 1), int), 2), "the input's shape"),
        (lambda x: F.max_unpool2d(x, x.astype(int), 2, output_size=[10, 8]), "output_size"),
        (lambda x: F.max_unpool2d(x, np.full(x.shape, 64), 2), "64 is out of range"),
        (lambda x: F.lp_pool2d(x, 0, 2), "norm_type"),
        (lambda x: nn.Pad2D([1, 2, 3]), "one number or 4"),
        (lambda x: nn.Pad2D(1, "edge"), "mode"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call(draw(1, 3, 4, 4))
