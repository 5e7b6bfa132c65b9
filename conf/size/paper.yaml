# The model and schedule of CEASC's released code.
width: ${usual.width}
batch_size: 4
epochs: 15
repeats: 5
validate_every: 1
crop: null
augment: paper
adamw_lr: 1.0e-4
proposals: 1000
regions: 512
hidden: 1024
