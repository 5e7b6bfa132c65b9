name: fixed
ratio: 0.9 # the inactive share
