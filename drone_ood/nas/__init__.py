"""The NAS-DO search space, its sparse coding, and the genotypes that a search finds."""
