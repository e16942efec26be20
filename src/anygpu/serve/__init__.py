"""The HTTP server behind `anygpu serve`. For several devices or machines, see `ray`."""
