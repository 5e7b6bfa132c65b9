defaults:
  - none
  - _self_

name: time
