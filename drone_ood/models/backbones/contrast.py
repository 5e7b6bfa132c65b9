"""Auto contrast, which undoes dim light, haze and colour casts, and leaves a typical photo much as it is."""

from torch import Tensor

_DEVIATIONS = 3
_MAX_GAIN = 6
"""A flat image, such as one of water, would otherwise become its noise."""


def auto_contrast(lines: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    """Map the values within three deviations of a colour's mean, and within 0 to 255, to that whole range.

    `lines` is `[batch, height, 3 * width]`. The statistics are `[batch, 3, 1, 1]`, of values from 0 to 1.
    """
    reach = (_DEVIATIONS * variance.sqrt()).clamp(min=0.5 / _MAX_GAIN)
    low, high = (mean - reach).clamp(min=0), (mean + reach).clamp(max=1)
    gain = 1 / (high - low).clamp(min=1 / _MAX_GAIN)
    offset, gain = (each.view(-1, 1, 3).repeat(1, 1, lines.shape[2] // 3) for each in (-255 * low * gain, gain))
    return (lines * gain).add_(offset).clamp_(0, 255)
