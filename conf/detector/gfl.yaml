name: gfl
min_score: 0.05
candidates: 3000 # best position and class pairs that enter NMS
nms_iou: 0.6
max_detections: 500
