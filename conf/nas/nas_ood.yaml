# @package _global_
# A search of DARTS cells, on images that a generator makes as hard as it can.
defaults:
  - override /ood: novel_domain

nas: nas_ood
backbone:
  cells: { darts: true, window: null, swin_light: null, swin_heavy: null }

when:
  size=paper: # a cell's nodes have half of its width
    backbone: { cells: { width: 72, nodes: 4, depth: 20 } }
    data: { crop: 512 }
  size=demo,small:
    ood: { width: 8 }
  task=retrain:
    ood: { learns: false }
  task=search_retrain:
    search: { inherit: true }
