"""Checks the column flags after all datasets are read, because any single dataset may lack a flag's column."""

from collections.abc import Collection

from fsdpqlora.config.sections import DataConfig
from fsdpqlora.config.types import listed
from fsdpqlora.data.columns.names import EXTRA_COLUMNS
from fsdpqlora.data.columns.roles import ANY_REASONING
from fsdpqlora.data.columns.row_filter import RowFilter
from fsdpqlora.data.readers.rows import plain_name
from fsdpqlora.data.stats import DataStats
from fsdpqlora.errors import UserError, short_list, suggestion

ROLES = {"label_column": "label", "reasoning_column": "reasoning", "options_column": "options"}


def check_flags_found_columns(
    config: DataConfig, stats: DataStats, flags: Collection[str] = ("filter", *ROLES)
) -> None:
    """Refuses a flag that had no effect on any dataset."""
    known = list(stats.roles_by_column())
    if config.filter and "filter" in flags:
        RowFilter(config.filter).check_columns(known)
    for flag in (flag for flag in ROLES if flag in flags and getattr(config, flag) != ANY_REASONING):
        found = set(map(plain_name, stats.columns_with(ROLES[flag])))
        for name in (name for name in listed(getattr(config, flag)) if plain_name(name) not in found):
            if plain_name(name) in map(plain_name, known):
                raise UserError(f"--{flag} {name} has no effect on these rows.", "Remove it.")
            hint = suggestion(name, known)
            raise UserError(f"--{flag} {name} is not among the columns: {short_list(known, 30)}.{hint}")


def resolve_reasoning_column(config: DataConfig, training: DataStats, others: list[DataStats]) -> str | None:
    """Resolves `--reasoning_column any` to one column name, or to None, if that reads the data in the same way."""
    if config.reasoning_column != ANY_REASONING:
        return config.reasoning_column
    found = {plain_name(column) for stats in (training, *others) for column in stats.columns_with("reasoning")}
    if found <= set(EXTRA_COLUMNS["reasoning"]):
        return None
    return next(iter(training.columns_with("reasoning")), ANY_REASONING) if len(found) == 1 else ANY_REASONING
