name: residual_fpn
depth: 2
