# @package _global_
detector:
  name: retinanet
  min_score: 0.05
  candidates: 3000 # best box and class pairs that enter NMS
  nms_iou: 0.5
  max_detections: 500
  anchor_side: 4.0 # of the smallest anchors, in strides

usual: # what this detector has in the paper; `width`, `head` and `neck` read it
  width: 512
  depth: 4
  strides: [8, 16, 32, 64, 128]
  extras: input
