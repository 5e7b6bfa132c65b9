# @package _global_
# With CEASC's schedule, which size=paper leaves as it is.
data:
  name: uavdt
  image_size: [1024, 540] # long and short side
  split: test # there is no val split, so the last checkpoint is kept
  frame_stride: 1 # train on every nth frame
  batch_size: 8
  shifts:
    weather: { source: [daylight], target: [night, fog] }
    altitude: { source: [low, medium], target: [high] }
    view: { source: [front, side, front_side], target: [bird] }
trainer:
  max_epochs: 6
schedule: # the rate drops tenfold after these fractions of the run, whatever its length
  drops_after: [4, 5]
  of_epochs: 6
