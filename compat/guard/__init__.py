"""Running a stranger's source without files, network, processes or environment."""
