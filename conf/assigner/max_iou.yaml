name: max_iou # RetinaNet's
neg_iou: 0.4
pos_iou: 0.5
min_pos_iou: 0.0 # a box's best anchor is positive from this IoU
