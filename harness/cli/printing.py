"""What the commands print. Text from users and servers stays text, and holds no key."""

import sys

from harness.report.text import inert, printable


def print_text(text: str) -> None:
    print(inert(text))


def print_json(data: bytes) -> None:
    """No line of JSON starts with a command, but some runners find theirs anywhere. An escape keeps the value."""
    sys.stdout.buffer.write(data.replace(b"##", rb"#\u0023"))


def print_error(lines: list[str]) -> None:
    from harness.apis.secrets import without_evident_secrets

    text = "\n".join(map(printable, lines))
    print(inert(f"error: {without_evident_secrets(text)}"), file=sys.stderr)
