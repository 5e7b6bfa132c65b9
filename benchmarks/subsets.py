"""Parts of VisDrone as datasets of their own."""

from pathlib import Path

import numpy as np
import yaml

from drone_ood.data.index import Index
from drone_ood.data.readers.visdrone import VisDrone


def link(index: Index, split: Path) -> None:
    """Fill the folder `split` with links to the images of `index` and to their annotations."""
    for image in map(Path, index.columns["image"].tolist()):
        for file in image, image.parents[1] / "annotations" / f"{image.stem}.txt":
            if not (place := split / file.parent.name / file.name).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(file.resolve())


def write_yolo(splits: dict[str, Index], place: Path) -> Path:
    """Lay `train` and `val` out for Ultralytics, and return its `data.yaml`."""
    for name, split in splits.items():
        link(split, place / name)
        (labels := place / name / "labels").mkdir(exist_ok=True)
        for record in split:
            low, high = np.hsplit((record.boxes / np.tile(record.size, 2)).clip(0, 1), 2)
            rows = np.column_stack([record.labels, (low + high) / 2, high - low])
            np.savetxt(labels / f"{record.name}.txt", rows, "%d %.6f %.6f %.6f %.6f")
    content = {name: f"{name}/images" for name in splits} | {"names": list(VisDrone.class_names)}
    (path := place / "data.yaml").write_text(yaml.safe_dump(content))
    return path
