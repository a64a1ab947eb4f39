"""Talks to a daemon, and starts one."""
