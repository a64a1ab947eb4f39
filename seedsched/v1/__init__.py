"""The stubs that `make stubs` generates from proto/."""
