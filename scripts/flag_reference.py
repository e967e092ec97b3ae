"""Prints docs/flags.md, from the flags' own declarations."""

from dataclasses import fields
from typing import Any

from fastcore.docments import docments

from fsdpqlora.commands.options import COMMANDS
from fsdpqlora.commands.parser import FLAGS
from fsdpqlora.config.flags import GROUPS
from fsdpqlora.config.types import describe


def table(title: str, flags: list[tuple[str, Any, Any, str]]) -> str:
    def shown(default: Any) -> str:
        if default is None:
            return ""
        if default is ...:
            return "required"
        return f"`{str(default).lower() if isinstance(default, bool) else default}`"

    rows = (
        f"| `{name}` | {describe(hint)} | {shown(default)} | {meaning} |\n" for name, hint, default, meaning in flags
    )
    return f"\n## {title}\n\n| Flag | Takes | Default | Meaning |\n|-|-|-|-|\n{''.join(rows)}"


def reference() -> str:
    text = "# Flags\n\n`train`, `plan` and `data` take those in the first groups, also from a `--config` file. "
    text += "`scripts/flag_reference.py` writes this page.\n"
    for group in GROUPS:
        comments = docments(group)
        text += table(
            str(group.__doc__),
            [(f"--{each.name}", each.type, each.default, comments[each.name]) for each in fields(group)],
        )
    for command, (_, options, shared) in COMMANDS.items():
        own = [(name.upper() if each.is_positional else f"--{name}", *each[:3]) for name, each in options.items()]
        text += table(f"`{command}`", own) if own else ""
        if 0 < len(shared) < len(FLAGS):
            text += f"\nIt also takes {', '.join(f'`--{flag}`' for flag in shared)}.\n"
    return text


if __name__ == "__main__":
    print(reference(), end="")
