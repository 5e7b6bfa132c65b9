name: ceasc
depth: ${usual.depth}
norm: ce_gn # ce_gn, gn, bn, in or none
context: pointwise # pointwise, conv3x3, ghost, cbam, criss_cross or interpolation
residual: global # global, focal or none
threshold: ${usual.threshold} # a position is computed if its mask gives it this chance or more
start: ${usual.mask_start} # an untrained mask's bias, as a chance
