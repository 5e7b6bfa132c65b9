defaults:
  - none
  - _self_

name: altitude
