# @package _global_
detector:
  name: gfl
  min_score: 0.05
  candidates: 3000 # best box and class pairs that enter NMS
  nms_iou: 0.6
  max_detections: 500

usual: # what this detector has in the paper; `width`, `head` and `neck` read it
  width: 512
  depth: 4
  strides: [8, 16, 32, 64, 128]
  extras: output
