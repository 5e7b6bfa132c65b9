# An FPN from stride 4, where the head computes that level's output convolution at active positions alone.
name: sparse_p2
strides: [4, 8, 16, 32]
