"""Auto contrast, which undoes dim light, haze and colour casts, and leaves a good photo much as it is."""

import torch
from torch import Tensor, nn

from drone_ood.structures import PADDING

_DEVIATIONS = 3
_MAX_GAIN = 6
"""A flat image, such as one of water, would otherwise become its noise."""
_STEP = 8


class AutoContrast(nn.Module):
    """Maps the values within three deviations of a colour's mean, and within 0 to 255, to that whole range.

    The statistics are those of every eighth pixel each way, without padding.
    """

    padding: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("padding", torch.tensor(PADDING, dtype=torch.float32), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        """`[batch, height, 3 * width]` lines for `[batch, height, width, 3]` pixels."""
        sample = pixels[:, ::_STEP, ::_STEP].flatten(1, 2).to(self.padding.dtype)
        weights = 1 - (sample == self.padding).to(sample.dtype).amin(2, keepdim=True)
        sample, share = sample / 255, weights.mean(1, keepdim=True).clamp(min=1e-3)  # no sum may overflow in fp16
        mean = (sample * weights).mean(1, keepdim=True) / share
        reach = _DEVIATIONS * (((sample - mean) * weights).square().mean(1, keepdim=True) / share).sqrt()
        reach = reach.clamp(min=0.5 / _MAX_GAIN)
        low, high = (mean - reach).clamp(min=0), (mean + reach).clamp(max=1)
        gain = 1 / (high - low).clamp(min=1 / _MAX_GAIN)
        offset, gain = (each.repeat(1, 1, pixels.shape[2]) for each in (-255 * low * gain, gain))
        return (pixels.flatten(2) * gain).add_(offset).clamp_(0, 255)
