defaults:
  - train
  - _self_

ckpt: null # a checkpoint, a run folder or an exported ONNX file
source: null # an image, a folder, a glob or a video
min_score: null # by default the checkpoint's, with boxes drawn from 0.3
annotate: true # write pictures and videos with boxes
masks: false # darken what the head skipped
