"""Other people's models and files come back as their layers, and work with other people's tools."""
