name: visdrone
image_size: [1333, 800] # long and short side
url: https://github.com/ultralytics/assets/releases/download/v0.0.0 # where the archives are, without data.root
