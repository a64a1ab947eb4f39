"""Compares runs: trials, their summary over seeds, and the HTML report. No Ray or torch."""
