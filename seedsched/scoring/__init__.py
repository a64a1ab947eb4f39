"""Turns rollouts into the scores that Prioritized Level Replay ranks levels by."""
