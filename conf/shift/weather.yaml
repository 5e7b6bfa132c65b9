defaults:
  - none
  - _self_

name: weather
