"""Stand-ins for the modules that old inference scripts import."""
