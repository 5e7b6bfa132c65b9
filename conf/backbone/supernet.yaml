name: supernet # for task=search
cells:
  width: 96
  nodes: 3
  window: 7
  swin_light: { width: 96, depth: 2, heads: 2 }
  swin_heavy: { width: 192, depth: 4, heads: 4 }
