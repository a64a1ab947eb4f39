"""Engines play levels. Each follows `base.Engine`, and is found through `selection`."""
