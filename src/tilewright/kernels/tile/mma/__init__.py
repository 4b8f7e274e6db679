"""Tiled MMAs: the instructions that multiply one step's operand tiles."""
