name: uavdt
image_size: [1024, 540] # long and short side
split: test # there is no val split, so the last checkpoint is kept
frame_stride: 1 # train on every nth frame
paper:
  batch_size: 8
  epochs: 6
  drops_after: [4, 5]
shifts:
  weather: { source: [daylight], target: [night, fog] }
  altitude: { source: [low, medium], target: [high] }
  view: { source: [front, side, front_side], target: [bird] }
