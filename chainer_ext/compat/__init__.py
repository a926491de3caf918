"""Makes Chainer import and compute right on today's Python and NumPy. Nothing here is public."""
