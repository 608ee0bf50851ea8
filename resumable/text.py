"""Users' text, made safe to show in a terminal."""


def printable(text: str) -> str:
    """Put `text` on one line, with each control character spelled out so that no terminal obeys it."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
