"""Python source from a Program. Only checked names and literals get into it."""
