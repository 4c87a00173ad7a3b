"""The HTML page of `estimate`."""
