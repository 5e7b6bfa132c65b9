defaults:
  - none
  - _self_

name: weather_iid
