"""Each image's own statistics, which leave out its padding."""

from torch import Tensor

STRIDE = 8
"""Of the grid that they are taken on."""


def find_unpadded(sample: Tensor, padding: Tensor) -> Tensor:
    """`[batch, 1, height, width]`: 0 where `sample` has the colour `padding`, and 1 elsewhere."""
    return 1 - (sample == padding).to(sample.dtype).amin(1, keepdim=True)


def moments(x: Tensor, unpadded: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of each channel of each image. They use no sum, which could overflow in fp16."""
    share = unpadded.mean((2, 3), keepdim=True).clamp(min=1e-3)
    mean = (x * unpadded).mean((2, 3), keepdim=True) / share
    return mean, ((x - mean) * unpadded).square().mean((2, 3), keepdim=True) / share
