"""Plays a policy on held-out levels, for any trainer."""
