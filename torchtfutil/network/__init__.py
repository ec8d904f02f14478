"""Network: one interface over torch modules, torch functions and TensorFlow 1 source."""
