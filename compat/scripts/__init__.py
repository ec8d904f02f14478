"""What only the user's own programs may use. Stored source can reach none of it."""
