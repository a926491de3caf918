"""Sphinx's settings, for `make docs`."""

project = "chainer_ext"
extensions = ["myst_parser"]
html_theme = "furo"
myst_heading_anchors = 4
