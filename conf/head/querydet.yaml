name: querydet
sparse_levels: 1 # the finest levels that run only where the level above asks; 0 turns the cascade off
threshold: 0.15
margin: 2 # positions opened around each query
