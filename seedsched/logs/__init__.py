"""Run folders and checkpoints, for any trainer. No Ray or torch."""
