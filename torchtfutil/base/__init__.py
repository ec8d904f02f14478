"""The ground floor: errors, names, nested structures, files, limits and ranks."""
