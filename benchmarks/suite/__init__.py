"""Small tasks on which a curriculum can be judged in minutes. `../curricula.py` runs them."""
