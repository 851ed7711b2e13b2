"""Text that comes from a process."""


def printable(text: str) -> str:
    """Spell out control characters, so that a process's name cannot drive a terminal or start a line."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
