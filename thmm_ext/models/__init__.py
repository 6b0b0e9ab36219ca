"""The models that users hold, each a thin face on its record."""
