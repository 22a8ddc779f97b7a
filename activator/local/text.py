"""Other people's text, made safe to print."""


def printable(text: str) -> str:
    """Text that cannot start a new line or steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
