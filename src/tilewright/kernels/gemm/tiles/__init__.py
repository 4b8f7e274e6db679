"""Tiles: the small products that a step is made of."""
