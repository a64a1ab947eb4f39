"""The handles that users hold: a run and its workers, the same in process and remote."""
