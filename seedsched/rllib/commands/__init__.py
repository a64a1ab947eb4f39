"""What `seedsched train` and `seedsched compare` do with RLlib."""

# It says which extra to install if RLlib cannot be imported.
import seedsched.rllib.integration  # noqa: F401
