"""Each image's own statistics, which leave out its padding and black bars."""

from torch import Tensor

STRIDE = 8
"""Of the grid that they are taken on."""
_BAR = 1 / 16
"""A row or column is a black bar if it all stays under this fraction of the image's brightest value."""


def find_picture(sample: Tensor, padding: Tensor) -> Tensor:
    """`[batch, 1, height, width]`: 0 in bars and where `sample` has the colour `padding`, and 1 elsewhere."""
    unpadded = 1 - (sample == padding).to(sample.dtype).amin(1, keepdim=True)
    light = sample.amax(1, keepdim=True) * unpadded
    rows, columns = light.amax(3, keepdim=True), light.amax(2, keepdim=True)
    return unpadded * (rows.minimum(columns) >= _BAR * rows.amax(2, keepdim=True)).to(sample.dtype)


def moments(x: Tensor, picture: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel of each image. They use no sum, which could overflow in fp16."""
    share = picture.mean((2, 3), keepdim=True).clamp(min=1e-3)
    mean = (x * picture).mean((2, 3), keepdim=True) / share
    return mean, ((x - mean) * picture).square().mean((2, 3), keepdim=True) / share
