"""How the whole picture moves from one frame to the next."""

import cv2
import numpy as np

_SIDE = 320
_GRID = 12, 8
_FEWEST_POINTS = 8


class CameraMotion:
    """Follows a grid of points in a small grey copy of each frame, and fits one similarity to most of them."""

    def __init__(self) -> None:
        self._previous: np.ndarray | None = None

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """The `[2, 3]` map from the previous frame's pixels to these. It is the identity if none can be found."""
        scale = _SIDE / max(pixels.shape)
        size = [2 * max(1, round(side * scale)) for side in pixels.shape[1::-1]]
        previous, self._previous = (
            self._previous,
            cv2.pyrDown(cv2.cvtColor(cv2.resize(pixels, size), cv2.COLOR_RGB2GRAY)),
        )
        if previous is None or previous.shape != self._previous.shape:
            return np.eye(2, 3)
        ticks = [
            (np.arange(count) + 0.5) / count * side for count, side in zip(_GRID, previous.shape[::-1], strict=True)
        ]
        before = np.dstack(np.meshgrid(*ticks)).reshape(-1, 2).astype(np.float32)
        after, status, _ = cv2.calcOpticalFlowPyrLK(previous, self._previous, before, before.copy(), winSize=(15, 15))
        if (found := status[:, 0] > 0).sum() < _FEWEST_POINTS:
            return np.eye(2, 3)
        fit, agree = cv2.estimateAffinePartial2D(before[found], after[found], ransacReprojThreshold=1.0, maxIters=200)
        if fit is None or agree.sum() < _FEWEST_POINTS:
            return np.eye(2, 3)
        return np.asarray(fit / [1, 1, scale])
