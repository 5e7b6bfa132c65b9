name: bdd100k
image_size: [1280, 720] # long and short side
paper: # twelve epochs, the usual schedule for this dataset
  batch_size: 8
  epochs: 12
  repeats: 1
  drops_after: [8, 11]
  augment: flip
shifts:
  weather: { source: [clear, overcast], target: [foggy, partly cloudy, rainy, snowy] }
  time: { source: [daytime, dawn/dusk], target: [night] }
