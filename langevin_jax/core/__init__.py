"""Protocols, noise, flattening and errors: the layer that every other package imports."""
