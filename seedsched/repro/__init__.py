"""What makes a run repeatable, and shows where two runs part."""
