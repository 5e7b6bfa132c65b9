# @package _global_
detector:
  name: faster_rcnn
  min_score: 0.05
  candidates: 3000 # best box and class pairs that enter NMS
  nms_iou: 0.5
  max_detections: 500
  anchor_side: 8.0 # in strides
  rescue_iou: 0.3 # an object's best anchor is positive from this IoU
  proposals: ${size.proposals}
  regions: ${size.regions} # that the second stage trains on in each image
  hidden: ${size.hidden}
  box_beta: 0.0 # of the smooth L1 losses; 0 is L1

usual: # what this detector has in the paper; `width`, `head` and `neck` read it
  width: 256
  depth: 4
  strides: [4, 8, 16, 32, 64]
  lean: { depth: 1, strides: [4, 8, 16, 32, 64] } # with one anchor size a level, it needs them all
  extras: pool
