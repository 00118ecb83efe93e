"""Ray's errors, as one line of a message."""


def reason_of(error: object) -> str:
    """Ray's own message, which says for instance that its memory monitor has killed a worker."""
    return " ".join(str(getattr(error, "cause", None) or error).split())[:1500]
