"""The HTTP API and the pages of `stancelab serve`: a thin layer over the packages below."""
