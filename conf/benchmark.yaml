defaults:
  - train
  - _self_
  - override /data: visdrone

mode: inference # or train
ckpt: null # without one, an untrained model runs on generated scenes
active: null # set the masks to this share; 0.1 for an untrained model
batch: 1 # images a call, for inference
images: 8 # how many different images to run
seconds: 10 # time to spend on measuring
steps: 30 # training steps to time
