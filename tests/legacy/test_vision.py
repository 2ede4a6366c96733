import random

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import framework as fw
from framework.vision import transforms as T

IMAGE = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)
BORDER = (2, 4), (1, 3), (0, 0)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (T.CenterCrop(2), IMAGE[1:3, 2:4]),
        (T.CenterCrop((4, 2)), IMAGE[:, 2:4]),
        (T.RandomHorizontalFlip(1), IMAGE[:, ::-1]),
        (T.RandomVerticalFlip(1), IMAGE[::-1]),
        (T.RandomVerticalFlip(0), IMAGE),
        (T.Pad((1, 2, 3, 4), 7), np.pad(IMAGE, BORDER, constant_values=7)),
        (T.Pad((1, 2, 3, 4), padding_mode="symmetric"), np.pad(IMAGE, BORDER, "symmetric")),
        (T.Pad((1, 2), padding_mode="reflect"), np.pad(IMAGE, ((2, 2), (1, 1), (0, 0)), "reflect")),
        (T.Resize(8, "nearest"), IMAGE.repeat(2, 0).repeat(2, 1)),
        (T.Resize((2, 3)), np.floor(IMAGE.reshape(2, 2, 3, 2, 3).mean((1, 3)) + 0.5)),
    ],
)
def test_arrays_and_tensors_get_the_same_pixels(transform, expected):
    expected = expected.astype(np.uint8)
    assert_array_equal(transform(IMAGE), expected, strict=True)
    assert_array_equal(transform(IMAGE[..., 0]), expected[..., 0], strict=True)
    batch = fw.to_tensor(IMAGE.transpose(2, 0, 1)[None])
    assert_array_equal(transform(batch).numpy()[0], expected.transpose(2, 0, 1), strict=True)


def test_a_pipeline_leaves_the_label_alone():
    mean, std = [0.1, 0.2, 0.3], [1.0, 2.0, 4.0]
    image, label = fw.vision.Compose([T.ToTensor(), T.Normalize(mean, std)])((IMAGE, 5))
    assert (image.dtype, label) == (fw.float32, 5)
    assert_allclose(image, ((IMAGE / 255 - mean) / std).transpose(2, 0, 1), atol=1e-6)
    array = T.Compose([T.Transpose(), T.Normalize(mean, 2, to_rgb=True)])(IMAGE)
    assert array.dtype == np.float32
    assert_allclose(array, ((IMAGE[..., ::-1] - mean) / 2).transpose(2, 0, 1), rtol=1e-6)
    assert T.Normalize(0.5, 0.5)(T.to_tensor(IMAGE[..., 0])).shape == [1, 4, 6]


def test_a_random_crop_reaches_every_place():
    random.seed(0)
    image = np.arange(1, 7).reshape(2, 3)
    crop = T.RandomCrop((3, 2), pad_if_needed=True)
    padded = np.pad(image, ((1, 1), (0, 0)))
    expected = {padded[i : i + 3, j : j + 2].tobytes() for i in range(2) for j in range(2)}
    assert {crop(image).tobytes() for _ in range(40)} == expected


def test_a_subclass_shares_its_parameters_between_the_keys():
    class Shift(T.BaseTransform):
        def _get_params(self, inputs):
            return inputs[0]

        def _apply_image(self, image):
            return image + self.params

        _apply_mask = _apply_image

    assert Shift(keys=("image", "mask"))((1, 10, 100)) == (2, 11, 100)
    with pytest.raises(NotImplementedError, match="'boxes'"):
        Shift(keys=("boxes",))


def test_tensors_differentiate_through_them():
    pipeline = T.Compose([T.Pad(1, 0.5), T.Resize((3, 4)), T.hflip, T.Normalize([1, 2], 3)])
    x = np.random.default_rng(0).normal(size=(2, 2, 3))
    fw.testing.check_vjp(lambda x: pipeline(x) ** 3, [x], order=2)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (T.CenterCrop(5), "inside an image of 4 by 6"),
        (T.RandomCrop(5), "inside an image of 4 by 6"),
        (T.Normalize([0, 0, 0], [1, 1, 1]), "4 channels as CHW"),
        (T.Normalize(0, 0), "std other than 0"),
        (T.Pad((1, 2, 3)), "1, 2 or 4 widths"),
        (T.Resize(0), "positive"),
        (T.Resize(2, "lanczos"), "'lanczos'"),
        (lambda image: T.hflip(image[None]), "height, width, channels"),
    ],
)
def test_bad_arguments(transform, message):
    with pytest.raises(ValueError, match=message):
        transform(IMAGE)
