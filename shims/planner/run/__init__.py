"""The last two stages: load a schedule onto its devices, and execute it."""
