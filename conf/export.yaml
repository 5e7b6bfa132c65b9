defaults:
  - train
  - _self_

ckpt: null # a checkpoint or a run folder
format: onnx # onnx, onnx_fixed or weights
shape: null # onnx_fixed: [WIDTH,HEIGHT] of the camera's frames
budget: 3840 # onnx_fixed: most active positions in a branch, which is also TensorRT's limit for TopK
