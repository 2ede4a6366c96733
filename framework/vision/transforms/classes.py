"""Transforms as objects, for a data set to call on each sample.

Random ones draw from Python's `random`, as Paddle's do, so `random.seed` repeats them.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from framework.vision.transforms import functional
from framework.vision.transforms.functional import Image, Size

Keys: TypeAlias = Sequence[str] | None


class Compose:
    """Applies each of `transforms` to the result of the one before."""

    def __init__(self, transforms: Sequence[Callable[..., Any]]) -> None:
        self.transforms = transforms

    def __call__(self, data: Any) -> Any:
        for transform in self.transforms:
            data = transform(data)
        return data


class BaseTransform:
    """Transforms an image, or the first items of a tuple, whose kinds `keys` names.

    A subclass has a method for each kind, such as `_apply_image` for "image". What its
    `_get_params` returns for the whole tuple is in `self.params`, so all items can share a draw.
    """

    def __init__(self, keys: Keys = None) -> None:
        self.keys = ("image",) if keys is None else keys
        self.params: Any = None
        for key in self.keys:
            if not hasattr(self, f"_apply_{key}"):
                raise NotImplementedError(f"{type(self).__name__} cannot transform a {key!r}.")

    def __call__(self, inputs: Any) -> Any:
        items = inputs if isinstance(inputs, tuple) else (inputs,)
        self.params = self._get_params(items)
        pairs = zip(self.keys, items, strict=False)
        results = [getattr(self, f"_apply_{key}")(item) for key, item in pairs]
        results += items[len(results) :]
        return results[0] if len(results) == 1 else tuple(results)

    def _get_params(self, inputs: tuple[Any, ...]) -> Any:
        return None


class ToTensor(BaseTransform):
    """Applies `to_tensor`."""

    def __init__(self, data_format: str = "CHW", keys: Keys = None) -> None:
        super().__init__(keys)
        self.data_format = data_format

    def _apply_image(self, img: Image) -> Image:
        return functional.to_tensor(img, self.data_format)


class Transpose(BaseTransform):
    """Reorders an image's axes. The default puts an array's channels first."""

    def __init__(self, order: Sequence[int] = (2, 0, 1), keys: Keys = None) -> None:
        super().__init__(keys)
        self.order = order

    def _apply_image(self, img: Image) -> Image:
        return functional.with_channels(img).transpose(self.order)


class Normalize(BaseTransform):
    """Applies `normalize`."""

    def __init__(
        self,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        data_format: str = "CHW",
        to_rgb: bool = False,
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.mean = mean
        self.std = std
        self.data_format = data_format
        self.to_rgb = to_rgb

    def _apply_image(self, img: Image) -> Image:
        return functional.normalize(img, self.mean, self.std, self.data_format, self.to_rgb)


class Resize(BaseTransform):
    """Applies `resize`."""

    def __init__(self, size: Size, interpolation: str = "bilinear", keys: Keys = None) -> None:
        super().__init__(keys)
        self.size = size
        self.interpolation = interpolation

    def _apply_image(self, img: Image) -> Image:
        return functional.resize(img, self.size, self.interpolation)


class Pad(BaseTransform):
    """Applies `pad`."""

    def __init__(
        self,
        padding: Size,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.padding = padding
        self.fill = fill
        self.padding_mode = padding_mode

    def _apply_image(self, img: Image) -> Image:
        return functional.pad(img, self.padding, self.fill, self.padding_mode)


class CenterCrop(BaseTransform):
    """Applies `center_crop`."""

    def __init__(self, size: Size, keys: Keys = None) -> None:
        super().__init__(keys)
        self.size = size

    def _apply_image(self, img: Image) -> Image:
        return functional.center_crop(img, self.size)


class RandomCrop(BaseTransform):
    """Pads an image as `pad` does, and cuts out a rectangle of `size` at a random place.

    With `pad_if_needed`, an image that is too small gets what it lacks on both sides.
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: str = "constant",
        keys: Keys = None,
    ) -> None:
        super().__init__(keys)
        self.size = functional.size_pair(size)
        self.padding = padding
        self.pad_if_needed = pad_if_needed
        self.fill = fill
        self.padding_mode = padding_mode

    def _apply_image(self, img: Image) -> Image:
        if self.padding is not None:
            img = functional.pad(img, self.padding, self.fill, self.padding_mode)
        height, width = self.size
        rows, columns = functional.height_and_width(img)
        if self.pad_if_needed:
            lacking = max(width - columns, 0), max(height - rows, 0)
            img = functional.pad(img, lacking, self.fill, self.padding_mode)
            rows, columns = functional.height_and_width(img)
        # `crop` reports an image that is too small.
        top = random.randint(0, max(rows - height, 0))
        left = random.randint(0, max(columns - width, 0))
        return functional.crop(img, top, left, height, width)


class _RandomFlip(BaseTransform):
    def __init__(self, prob: float = 0.5, keys: Keys = None) -> None:
        if not 0 <= prob <= 1:
            raise ValueError(f"{type(self).__name__}: prob must be from 0 to 1, not {prob}.")
        super().__init__(keys)
        self.prob = prob


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right, with probability `prob`."""

    def _apply_image(self, img: Image) -> Image:
        return functional.hflip(img) if random.random() < self.prob else img


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom, with probability `prob`."""

    def _apply_image(self, img: Image) -> Image:
        return functional.vflip(img) if random.random() < self.prob else img
