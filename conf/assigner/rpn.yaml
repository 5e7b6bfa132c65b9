name: max_iou # with a region proposal network's thresholds
neg_iou: 0.3
pos_iou: 0.7
min_pos_iou: 0.3
