"""Keeps a daemon's runs on disk."""
