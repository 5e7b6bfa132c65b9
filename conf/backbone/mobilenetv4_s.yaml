name: mobilenetv4_conv_small.e2400_r224_in1k
pretrained: true
freeze_stride: 2
freeze_norm: false
expansion: false # leave out the last 1x1 convolution, of 960 channels
