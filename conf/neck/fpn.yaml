name: fpn
strides: [8, 16, 32, 64, 128]
