"""Text from users and servers, made safe to show."""


def printable(text: str) -> str:
    """One line, without the control characters that could steer a terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
