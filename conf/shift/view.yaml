defaults:
  - none
  - _self_

name: view
