"""Table input and output: format detection, column roles, and streaming readers and writers."""
