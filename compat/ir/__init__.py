"""What traced graphs are made of: blocks, shapes, types and budgets."""
