"""The recipe: its settings, their checks and the presets."""
