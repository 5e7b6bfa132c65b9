# An FPN from stride 4, where the head computes that level's output convolution at active positions alone.
name: fpn
strides: [4, 8, 16, 32]
extras: ${usual.extras}
sparse_output: true
