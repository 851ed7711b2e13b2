"""Keeps text from a process harmless in a terminal, a label or a file of lines."""


def printable(text: str) -> str:
    """Spell out control characters, so that a process's name cannot drive a terminal or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
