"""What `hrrd iket verify` found of a process's GPU kernels, kept in its folder with the cubins that were compared."""

from __future__ import annotations

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import TypedDict

from hrrd.archive.files.folder import Folder, Tree, describe
from hrrd.archive.files.space import Reserve
from hrrd.archive.format.body import MAX_JSON_BYTES, MalformedError, checked, parse_json

IKET = "iket"
VERDICT = "verdict.json"
CUBINS = ("unpatched.cubin", "patched.cubin")
MAX_PROBLEMS = 200
_MAX_REASON = 500
_MAX_KERNELS = 10_000


class IketProblem(TypedDict):
    """One way in which a patch breaks the rules."""

    address: int | None
    reason: str


class IketResult(TypedDict):
    """The stored verdict on one GPU kernel's patch."""

    kernel: str
    passed: bool
    site_count: int | None
    problem_count: int
    problems: list[IketProblem]
    sha256: dict[str, str]


def write_verdict(
    folder: Folder,
    kernel: str,
    site_count: int | None,
    problems: Sequence[tuple[int | None, str]],
    cubins: Mapping[str, bytes],
) -> None:
    """Replaces the kernel's earlier verdict. `cubins` is empty if the patched one could not be rebuilt."""
    verdict = {
        "kernel": kernel,
        "passed": not problems,
        "site_count": site_count,
        "problem_count": len(problems),
        "problems": [{"address": at, "reason": reason[:_MAX_REASON]} for at, reason in problems[:MAX_PROBLEMS]],
        "sha256": {name: hashlib.sha256(data).hexdigest() for name, data in cubins.items()},
    }
    name = hashlib.sha256(kernel.encode(errors="backslashreplace")).hexdigest()[:16]
    with folder.claim(IKET) as kernels, kernels.claim(name) as place:
        # The verdict goes first and comes back last, so none ever stands beside cubins that it is not about.
        for stale in (VERDICT, *CUBINS):
            place.unlink(stale)
        Reserve().check(place, sum(map(len, cubins.values())))
        for cubin, data in cubins.items():
            place.replace(cubin, data, sync=True)
        place.replace(VERDICT, json.dumps(verdict, indent=1).encode() + b"\n", sync=True)


def read_verdicts(folder: Tree, problems: list[str]) -> list[IketResult]:
    """Rejected kernels first, then by name. One that cannot be read is named in `problems`."""
    verdicts = []
    try:
        with contextlib.closing(folder.child(IKET)) as kernels:
            names = sorted(kernels.names())
            if len(names) > _MAX_KERNELS:
                problems.append(f"{kernels.path}: only {_MAX_KERNELS:,} of its {len(names):,} verdicts are read")
            for name in names[:_MAX_KERNELS]:
                try:
                    with contextlib.closing(kernels.child(name)) as place:
                        verdicts.append(_parse(place.read(VERDICT, MAX_JSON_BYTES)))
                except OSError as error:
                    problems.append(describe(error, f"{kernels.path}/{name}"))
                except MalformedError as error:
                    problems.append(f"{kernels.path}/{name}/{VERDICT}: {error}")
    except FileNotFoundError:
        pass
    except OSError as error:
        problems.append(describe(error, f"{folder.path}/{IKET}"))
    return sorted(verdicts, key=lambda verdict: (verdict["passed"], verdict["kernel"]))


def _parse(text: bytes) -> IketResult:
    document = parse_json(text)
    problems = [checked(problem, dict) for problem in checked(document.get("problems"), list)[:MAX_PROBLEMS]]
    digests = checked(document.get("sha256"), dict)
    return {
        "kernel": checked(document.get("kernel"), str),
        "passed": checked(document.get("passed"), bool),
        "site_count": checked(document.get("site_count"), int, None),
        "problem_count": checked(document.get("problem_count"), int),
        "problems": [
            {"address": checked(problem.get("address"), int, None), "reason": checked(problem.get("reason"), str)}
            for problem in problems
        ],
        "sha256": {name: checked(digests[name], str) for name in CUBINS if name in digests},
    }
