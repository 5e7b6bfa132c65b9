name: ceasc
norm: ce_gn # ce_gn, gn, bn, in or none
context: pointwise # pointwise, conv3x3, ghost, cbam, criss_cross or interpolation
residual: global # global, focal or none
