"""Drawing with any generator: seeds, styles, films and directions."""
