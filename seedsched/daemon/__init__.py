"""The daemon, and the client that calls it."""
