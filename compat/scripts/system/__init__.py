"""Files, flags, logs and devices."""
