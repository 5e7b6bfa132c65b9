# @package _global_
# With the usual schedule for this dataset, which size=paper leaves as it is.
data:
  name: bdd100k
  image_size: [1280, 720] # long and short side
  batch_size: 8
  repeats: 1
  augment: flip
  shifts:
    weather: { source: [clear, overcast], target: [foggy, partly cloudy, rainy, snowy] }
    time: { source: [daytime, dawn/dusk], target: [night] }
trainer:
  max_epochs: 12
schedule:
  drops_after: [8, 11]
  of_epochs: 12
