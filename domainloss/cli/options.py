"""Values that several commands take."""

import typer


def names_in(text: str | None, option: str) -> list[str] | None:
    """From ``a,b``, or ``[a,b]`` as LLM-Shearing's scripts have it."""
    if text is None:
        return None
    inner = text[1:-1] if text.startswith("[") and text.endswith("]") and text.count("[") == 1 else text
    names = [name.strip() for name in inner.split(",")]
    if not all(names) or len(set(names)) < len(names):
        raise typer.BadParameter("expected distinct names between commas", param_hint=option)
    return names
