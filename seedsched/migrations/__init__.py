"""Upgrades what earlier releases stored, so that all other code reads today's formats only.

Each reader passes what it has read through its function here. Reading changes no file.
docs/architecture.md lists the formats, and the steps for changing one.
"""
