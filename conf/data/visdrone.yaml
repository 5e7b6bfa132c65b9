# @package _global_
# The defaults are CEASC's schedule for this dataset.
data:
  name: visdrone
  image_size: [1333, 800] # long and short side
