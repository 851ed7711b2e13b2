"""What a pusher tells of itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

SKIP_REASONS = ("too_old", "refused", "pruned", "damaged", "no_cpu_time")


@dataclass
class PushProgress:
    """A pusher's totals, and how far it has come.

    All that was recorded before `done_until_ns`, since the epoch, has been sent or skipped; None until that is
    known. `problem` says what keeps it from going on. `skipped_ns` is processes' recorded time, by reason.
    """

    done_until_ns: int | None = None
    problem: str = ""
    profiles: int = 0
    sent_bytes: int = 0
    failures: int = 0
    restarts: int = 0
    merged_processes: int = 0
    series: int = 0
    skipped_ns: dict[str, int] = field(default_factory=lambda: dict.fromkeys(SKIP_REASONS, 0))

    def after(self, earlier: PushProgress) -> PushProgress:
        """With the totals of the pushers before this one, so that no counter falls."""
        totals = ("profiles", "sent_bytes", "failures", "restarts", "merged_processes")
        return replace(
            self,
            done_until_ns=self.done_until_ns or earlier.done_until_ns,
            skipped_ns={reason: ns + earlier.skipped_ns[reason] for reason, ns in self.skipped_ns.items()},
            **{name: getattr(self, name) + getattr(earlier, name) for name in totals},
        )
