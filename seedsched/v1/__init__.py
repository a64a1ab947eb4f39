"""The wire contract: stubs generated from proto/, and their conversions."""
