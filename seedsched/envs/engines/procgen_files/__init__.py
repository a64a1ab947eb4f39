"""Finds, fetches and stores the library that Procgen's makers built, and its pictures.

Their wheels are tagged for Python 3.10 at most, but the library inside is tied to no Python.
"""
