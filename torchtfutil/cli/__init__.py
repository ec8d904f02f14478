"""The `torchtfutil` command."""
