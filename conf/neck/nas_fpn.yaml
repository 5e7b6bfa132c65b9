name: nas_fpn
strides: [8, 16, 32, 64, 128]
stacks: 7
