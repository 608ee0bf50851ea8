"""Users' text, made safe to show in a terminal."""


def printable(text: str) -> str:
    """Put `text` on one line, with each control character spelled out so that no terminal obeys it.

    Args:
        text: A name, a path, an error's text, or a line that holds any of them.
    """
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def labelled(label: str, message: str) -> str:
    """Make a message of several lines printable, and indent them so that none can pass for other output.

    Args:
        label: What the first line begins with, such as "error: ".
        message: The text.
    """
    indent = " " * len(label)
    return label + f"\n{indent}".join(map(printable, message.split("\n")))
