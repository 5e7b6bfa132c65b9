name: dense
norm: auto # gn, none, or auto for whichever the detector has in the paper
conv: full # full or separable
