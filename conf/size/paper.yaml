# The model and schedule of the dataset's paper.
width: ${usual.width}
batch_size: ${data.paper.batch_size}
epochs: ${data.paper.epochs}
repeats: ${data.paper.repeats}
validate_every: 1
crop: null
augment: ${data.paper.augment}
adamw_lr: 1.0e-4
proposals: 1000
regions: 512
hidden: 1024
search:
  lr: 3.0e-4
  tolerance: 1.0e-3
  cells:
    width: 96
    nodes: 3
    window: 7
    swin_light: { width: 96, depth: 2, heads: 2 }
    swin_heavy: { width: 192, depth: 4, heads: 4 }
