"""Times peers in a process of their own, so that a fault, an exit or a hang costs only them."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
from peer import Row, Setting
from timing import TIMED_REPLAYS, capture, replay_us

Settings = Callable[[Row], Iterator[Setting]]

MAX_STARTS = 3


@dataclass
class Trial:
    peer: str
    setting: str = ""
    control: bool = False
    us: float | None = None
    error: str | None = None


def summarize(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


class Captured:
    """A setting that passed its check, as a graph."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        setting.check(setting.run())
        self.graph = capture(self.launch)

    def launch(self) -> None:
        self.out = self.setting.run()

    def time(self) -> float:
        us = replay_us(self.graph)
        if self.setting.stateless:
            self.out.zero_()
            self.graph.replay()
            self.setting.check(self.out)
        # A rest as long as the work, so that the next setting does not start at the power limit.
        time.sleep(us * 1e-6 * TIMED_REPLAYS)
        return us


def run_row(name: str, settings: Settings, row: Row, await_turn: Callable[[], Any]) -> list[Trial]:
    """Peers raise errors of many types, and none of them may end the run."""
    trials, captured = [], []
    try:
        for setting in settings(row):
            trials.append(trial := Trial(setting.peer, setting.name, setting.control))
            try:
                captured.append((trial, Captured(setting)))
            except Exception as error:
                trial.error = summarize(error)
    except Exception as error:
        trials.append(Trial(name, "set-up", error=summarize(error)))
    # After a fault this raises, and so ends a process that has become useless.
    torch.cuda.synchronize()
    await_turn()
    for trial, graph in captured:
        try:
            trial.us = graph.time()
        except Exception as error:
            trial.error = summarize(error)
    return trials


def serve(name: str, settings: Settings, load: Callable[[], Any] | None, pipe: Connection) -> None:
    def await_turn() -> None:
        pipe.send("prepared")
        pipe.recv()

    if load:
        load()
    while True:
        trials = run_row(name, settings, pipe.recv(), await_turn)
        torch.cuda.empty_cache()
        pipe.send(trials)


class PeerProcess:
    """Processes `prepare` a row together, then `time` it one by one."""

    def __init__(
        self, name: str, settings: Settings, load: Callable[[], Any] | None, time_limit: float
    ) -> None:
        self.name, self.time_limit = name, time_limit
        self.arguments = (name, settings, load)
        self.starts = 0
        self.start()

    def start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(*self.arguments, theirs))
        self.process.start()
        theirs.close()
        self.starts += 1
        self.failure: str | None = None

    def stop(self) -> None:
        self.process.kill()
        self.process.join()

    def prepare(self, row: Row) -> None:
        if self.failure and self.starts < MAX_STARTS:
            self.start()
        self.send(row)

    def await_prepared(self) -> None:
        self.receive()

    def time(self) -> list[Trial]:
        self.send("time")
        trials = self.receive()
        return [Trial(self.name, error=self.failure)] if self.failure else trials

    def send(self, message: object) -> None:
        # The next receive reports a process that has ended.
        with contextlib.suppress(OSError):
            self.pipe.send(message)

    def receive(self) -> Any:
        if self.failure:
            return None
        try:
            if self.pipe.poll(self.time_limit):
                return self.pipe.recv()
            self.failure = f"no answer in {self.time_limit:g} s"
        except (EOFError, OSError):
            self.failure = "the end of its process"
        self.stop()
        return None
