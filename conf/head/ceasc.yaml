name: ceasc
depth: 4
