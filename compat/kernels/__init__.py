"""The torch functions that the nodes of a traced graph call."""
