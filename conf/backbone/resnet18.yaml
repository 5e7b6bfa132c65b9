name: resnet18.tv_in1k # any timm feature model
pretrained: true
freeze_stride: 4 # with pretrained weights, stages up to this stride are not trained
freeze_norm: true # with pretrained weights, batch-norm statistics stay fixed
