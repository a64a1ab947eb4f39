"""The command line. Each module holds the commands on one subject."""
