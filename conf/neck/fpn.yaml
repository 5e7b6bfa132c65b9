name: fpn
strides: ${usual.strides} # the levels that the head sees
extras: ${usual.extras} # levels past stride 32 come from the last output or input, or by pool
