"""One reader for each format. All of them give an `Index`."""
