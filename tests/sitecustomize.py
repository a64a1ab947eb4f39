"""Python imports this in every process that a test starts, Ray's workers included."""

import gc

# Importing torch and RLlib makes millions of objects, and a fifth of its time is spent collecting.
gc.set_threshold(200_000, 30, 100)
