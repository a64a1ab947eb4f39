"""What makes a run repeatable, and finds where two runs diverge."""
