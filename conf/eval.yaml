defaults:
  - train
  - _self_

ckpt: null # a checkpoint or a run folder; its model and dataset replace the defaults
predictions: null # a folder or zip archive of result files
subset: false # score only the images that have a result file
