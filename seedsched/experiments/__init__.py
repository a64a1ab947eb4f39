"""Run folders, evaluation, statistics and reports, for any trainer. No Ray or torch."""
