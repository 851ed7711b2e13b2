"""The strategy that was chosen for a family, and how that is explained."""

from __future__ import annotations

import logging
import time
from dataclasses import dataclass

from hrrd.capture.events.event_set import Attachment
from hrrd.capture.tasks.process import CapturedProcess
from hrrd.config.capture import CaptureOptions
from hrrd.discovery.rules import Rule
from hrrd.records import SourceStatus

log = logging.getLogger(__name__)

_LEFT_OUT = {
    "cgroup": "cgroup events are used, so samples hold no counters and short-lived threads' time is estimated",
    "threads": "only threads that stay busy are sampled",
    "counting": "it is counted but not sampled",
    "procfs": "it is neither sampled nor counted by perf_event, only read from procfs",
}


@dataclass
class StrategyChoice:
    """`why` says why it is not the usual strategy. `wanted` is what was asked for when it was made."""

    attachment: Attachment
    wanted: CaptureOptions
    why: str | None
    made_s: float
    whole_rule: Rule | None = None
    births: int = 0

    def tell(self, processes: list[CapturedProcess], usual: CaptureOptions, *, quietly: bool) -> None:
        """Say, in each archive and once in the log, what the strategy leaves out and why it was chosen."""
        plan = self.attachment.plan
        text = _LEFT_OUT.get(plan.strategy)
        reason = f"{text}, because {self.why}" if text and self.why else text
        if self.wanted.frequency_hz != usual.frequency_hz and plan.samples:
            reason = "; ".join(filter(None, [reason, "the rate is lowered to keep hrrd within max_cpu"]))
        if plan.rate_problem:
            reason = "; ".join(filter(None, [reason, f"the rate is lowered, because {plan.rate_problem}"]))
        status = SourceStatus("sampling", "absent" if reason else "working", reason or "")
        news = [process for process in processes if process.sources.get("sampling") != status]
        for process in news:
            process.set_source(time.monotonic_ns(), status)
        if news and not quietly:
            log.warning("Process %d (%s): %s", news[0].pid, news[0].comm, reason)
