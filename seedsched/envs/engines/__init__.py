"""Engines play levels. Each follows `protocol.Engine`, and is found through `registry`."""
