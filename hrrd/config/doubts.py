"""Finds the settings that are valid, but probably not what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hrrd.config.settings import Settings

_MOST_CPUS_USED = 2  # the daemon and its worker each run one thread of Python at a time
_SHORT_HISTORY_S = 3600


def doubts_about(settings: Settings) -> Iterator[str]:
    """A warning for each."""
    if (cpus := settings.max_cpu) > _MOST_CPUS_USED:
        yield f'max_cpu is {cpus:g} whole CPUs, which limits nothing; for {cpus:g}% of one CPU, write "{cpus:g}%"'
    if settings.budget.max_age_ns and (age_s := settings.budget.max_age_ns / 1e9) < _SHORT_HISTORY_S:
        yield f"max_age is only {age_s:g} s, and all older data is deleted; m is minutes, and d is days"
    for number, rule in enumerate(settings.exclude, 1):
        for key, patterns in (("comm", rule.comm), ("cmdline", rule.cmdline)):
            for pattern in filter(_matches_everything, patterns):
                yield (
                    f"[[exclude]] {number}: {key} = {pattern.pattern!r} matches every process, as an empty pattern "
                    f"does; name those to leave out, as in {key} = '^(sshd|vault)'"
                )


def _matches_everything(pattern: re.Pattern[str]) -> bool:
    """Also where only one alternative is empty, as in `sshd|`."""
    return all(pattern.search(text) for text in ("", "a", "0 /"))
