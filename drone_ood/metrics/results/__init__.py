"""Each dataset's own format of result files."""

from drone_ood.metrics.results import bdd100k, coco, uavdt, visdrone, yolo
from drone_ood.metrics.results.base import ResultFormat

FORMATS: dict[str, type[ResultFormat]] = {
    "visdrone": visdrone.VisDroneResults,
    "uavdt": uavdt.UAVDTResults,
    "bdd100k": bdd100k.BDD100KResults,
    "coco": coco.CocoResults,
    "yolo": yolo.YoloResults,
}
