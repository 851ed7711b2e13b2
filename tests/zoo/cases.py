"""The zoo: small real jobs with one fault each, or none, and what `hrrd explain` must say of them."""

from pathlib import Path
from typing import NamedTuple

RECORDINGS = Path(__file__).with_name("recordings")


class Case(NamedTuple):
    """`kind`, `function` and `culprits` are those of the first finding. `gpu` is `lab`, for a guest, or `nvml`."""

    program: str
    fault: str
    kind: str | None = None
    function: str | None = None
    ranks: int = 0
    culprits: tuple[int, ...] = ()
    seconds: int = 10
    gpu: str | None = None

    @property
    def name(self):
        return f"{self.program}-{self.fault}" + f"-{self.ranks}" * (self.fault == "none")

    def is_told_by(self, findings, *, is_loaded=False):
        if self.kind is None:
            return all(is_loaded and finding["kind"] == "oversubscribed" for finding in findings)
        wanted = self.kind, self.function, list(self.culprits)
        return bool(findings) and (findings[0]["kind"], findings[0]["function"], findings[0]["ranks"]) == wanted


def _of_kind(program, kind, function=None, **options):
    return Case(program, kind, kind, function, **options)


FAULTS = [
    _of_kind("vision", "hang", "refresh_cache", ranks=2, culprits=(1,), seconds=18),
    _of_kind("language", "hang", "Trainer.wait_for_shard", ranks=2, culprits=(0,), seconds=18),
    Case("vision", "hang-in-worker", "hang", "download_label", seconds=18),
    _of_kind("vision", "straggler", "sort_boxes", ranks=2, culprits=(1,)),
    _of_kind("language", "straggler", "Trainer.log_to_server", ranks=2, culprits=(0,)),
    _of_kind("vision", "data-loader", "augment"),
    _of_kind("language", "data-loader", "tokenize"),
    _of_kind("vision", "slow-storage", "read_image"),
    _of_kind("language", "slow-storage", "open_shard"),
    _of_kind("vision", "checkpoint", "save_checkpoint"),
    _of_kind("language", "checkpoint", "Trainer.write_state"),
    _of_kind("vision", "gil", "upload_metrics"),
    _of_kind("language", "gil", "watch_temperature"),
    _of_kind("vision", "gc", "tidy_up"),
    _of_kind("language", "gc", "Trainer.build_features"),
    _of_kind("vision", "cpu-throttled"),
    _of_kind("language", "cpu-throttled"),
    _of_kind("vision", "oversubscribed"),
    _of_kind("language", "oversubscribed", ranks=3, culprits=(0, 1, 2)),
    _of_kind("vision", "recompile", "train"),
    _of_kind("language", "recompile", "Trainer.train_step"),
    # These two free far more than they keep, so that their page faults cannot name a function.
    _of_kind("vision", "memory-growth", seconds=15),
    _of_kind("language", "memory-growth", seconds=15),
    _of_kind("diffusion", "memory-growth", "keep_frames", gpu="nvml", seconds=25),
    _of_kind("generate", "memory-growth", "Decoder.extend_cache", gpu="nvml", seconds=25),
    _of_kind("vision", "crash", "decode_header", ranks=2, culprits=(1,)),
    _of_kind("language", "crash", ranks=2, culprits=(0,)),
    _of_kind("diffusion", "host-sync", "clip_gradients", gpu="nvml"),
    _of_kind("generate", "host-sync", "Decoder.pick_token", gpu="nvml"),
    _of_kind("diffusion", "launch-bound", "update_each_parameter", gpu="nvml"),
    _of_kind("generate", "launch-bound", "Decoder.attend_by_head", gpu="nvml"),
    _of_kind("diffusion", "gpu-error", gpu="nvml", seconds=6),
    _of_kind("generate", "gpu-error", gpu="nvml", seconds=6),
    _of_kind("diffusion", "gpu-idle", "plot_samples", gpu="lab", seconds=20),
    _of_kind("generate", "gpu-idle", "Decoder.call_filter_service", gpu="lab", seconds=20),
    _of_kind("diffusion", "gpu-throttled", gpu="lab"),
    _of_kind("generate", "gpu-throttled", gpu="lab"),
    _of_kind("diffusion", "oom", "keep_frames", gpu="lab", seconds=90),
    _of_kind("generate", "oom", "Decoder.extend_cache", gpu="lab", seconds=90),
]
HEALTHY = [
    case
    for program in ("vision", "language")
    for case in (
        Case(program, "none"),
        Case(program, "none", ranks=2),
        Case(program, "compiling", seconds=20),
        Case(program, "long-checkpoint", ranks=2, seconds=20),
        Case(program, "evaluation", ranks=2, seconds=20),
        Case(program, "idle-server", seconds=18),
    )
] + [Case(program, "none", gpu="nvml") for program in ("diffusion", "generate")]
CASES = {case.name: case for case in (*FAULTS, *HEALTHY)}
