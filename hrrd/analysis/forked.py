"""Makes calls ahead of need in forked children, so that reading uses several CPUs."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from multiprocessing.process import BaseProcess
from typing import IO, Any, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def forked_map(
    function: Callable[[Item], Result], items: Sequence[Item], children: int, shared: Iterable[object] = ()
) -> Generator[Result | None, None, None]:
    """The result for each item, in order, with at most so many under way. None where the child has failed.

    A result comes back as a copy, except for the `shared` objects in it, which must be older than this call.
    """
    known = {id(each): each for each in shared}
    waiting = deque(items)
    under_way: deque[_ForkedCall | None] = deque()

    def start_more() -> None:
        while waiting and len(under_way) < children:
            try:
                under_way.append(_ForkedCall(function, waiting.popleft(), known))
            except OSError:
                under_way.append(None)

    try:
        start_more()
        while under_way:
            child = under_way.popleft()
            result = child.result() if child else None
            start_more()
            yield result
    finally:
        for child in filter(None, under_way):
            child.stop()


class _ForkedCall:
    """One call in a forked process, which sends the result through a pipe."""

    def __init__(self, function: Callable[[Any], object], item: object, known: dict[int, object]) -> None:
        self._known = known
        ours, theirs = os.pipe()
        self._pipe = os.fdopen(ours, "rb")
        with os.fdopen(theirs, "wb") as pipe:
            context = multiprocessing.get_context("fork")
            self._process: BaseProcess = context.Process(target=self._call, args=(function, item, pipe), daemon=True)
            self._process.start()

    def result(self) -> Any:
        try:
            return _SharingUnpickler(self._pipe, self._known).load()
        except (EOFError, OSError, pickle.UnpicklingError):
            return None
        finally:
            self.stop()

    def stop(self) -> None:
        self._pipe.close()
        self._process.kill()
        self._process.join()

    def _call(self, function: Callable[[Any], object], item: object, pipe: IO[bytes]) -> None:
        self._pipe.close()
        with contextlib.suppress(Exception, KeyboardInterrupt), pipe:
            result = function(item)
            (_SharingPickler(pipe, self._known) if self._known else pickle.Pickler(pipe, -1)).dump(result)


class _SharingPickler(pickle.Pickler):
    """Sends an object that the parent has too as its address, which a fork keeps."""

    def __init__(self, file: IO[bytes], known: dict[int, object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._known = known

    def persistent_id(self, obj: object) -> int | None:
        return id(obj) if id(obj) in self._known else None


class _SharingUnpickler(pickle.Unpickler):
    """Turns such an address into the parent's own object."""

    def __init__(self, file: IO[bytes], known: dict[int, object]) -> None:
        super().__init__(file)
        self._known = known

    def persistent_load(self, pid: int) -> object:
        return self._known[pid]
