name: dense
depth: 4
