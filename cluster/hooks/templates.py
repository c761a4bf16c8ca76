"""Edits Serve's template of the HAProxy configuration, which is one reason that Ray is pinned."""

BACKEND = "{{ backend.name or 'unknown' }}"


def edit(template: str, changes: dict[str, str]) -> str:
    """Raises if a text is missing, so that another version of Ray cannot silently drop a limit."""
    for old, new in changes.items():
        if old not in template:
            raise LookupError(f"Ray Serve's HAProxy template lacks {old!r}")
        template = template.replace(old, new)
    return template
