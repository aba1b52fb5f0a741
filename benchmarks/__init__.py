"""The built-in loaders beside the ordinary way to load the same data. Run with `make bench`."""
