defaults:
  - train
  - _self_
