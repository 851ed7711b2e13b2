"""A pusher's clock that moves only when the pusher waits."""

from hrrd.push.pace import Pace


class FakePace(Pace):
    """`on_sleep` is called after each pause, and tells the pusher to stop by giving True."""

    def __init__(self, wall_ns=0, cpu_share=None, on_sleep=lambda: False):
        self.elapsed_s = self.used_cpu_s = 0.0
        self.pauses, self._start_wall_ns, self._on_sleep = [], wall_ns, on_sleep
        super().__init__(cpu_share=cpu_share)

    def now_s(self):
        return self.elapsed_s

    def wall_ns(self):
        return self._start_wall_ns + round(self.elapsed_s * 1e9)

    def cpu_s(self):
        return self.used_cpu_s

    def _is_told_to_stop_within(self, seconds):
        if not seconds:
            return False
        self.elapsed_s += seconds
        self.pauses.append(seconds)
        return bool(self._on_sleep())
