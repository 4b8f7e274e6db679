"""Turns a traced kernel into C++, and that into machine code."""
