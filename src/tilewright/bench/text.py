"""Escapes text that came from a user's file."""


def inert(text: str) -> str:
    """Escapes each character that a terminal would obey, or that XML cannot hold."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)
