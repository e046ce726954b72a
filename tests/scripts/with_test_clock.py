"""`with_test_clock.py STALLS DSJOB ARGUMENT...` runs dsjob with a test clock in its launcher.

No timeout of the launcher expires. Its ticks stand still until a planted stall is in place, and
then run fast. STALLS is a JSON list of those stalls, in order, with these keys:

    attempt   the attempt in which it occurs
    beats     [step, phase] of each rank, as the launcher must know them
    frozen    a rank that the launcher must know to be stopped by a signal
    seconds   end the stall after this much silence, by creating the file `release`
"""

import asyncio
import json
import runpy
import sys
from pathlib import Path

import psutil

from dsjob_runtime.agent import main as agent
from dsjob_runtime.agent.relay import Relay
from dsjob_runtime.host.processes import Children
from dsjob_runtime.launcher import main as launcher
from dsjob_runtime.launcher import watch
from dsjob_runtime.launcher.clock import Clock
from dsjob_runtime.launcher.hangs import Watchdog


class StallClock(Clock):
    def __init__(self, stalls):
        self._stalls = stalls
        self._watchdogs = []  # one for each attempt so far

    def new_watchdog(self, *args):
        self._watchdogs.append(Watchdog(*args))
        return self._watchdogs[-1]

    def now(self):
        return 0.0

    async def wait_for(self, awaitable, timeout):
        return await awaitable

    async def tick(self):
        await asyncio.sleep(0.002)  # lets the launcher handle the previous tick
        while not self._is_stalled():
            await asyncio.sleep(0.02)

    def _is_stalled(self):
        stall = next((s for s in self._stalls if s["attempt"] == len(self._watchdogs)), None)
        if not stall:
            return False
        watchdog = self._watchdogs[-1]
        if "frozen" in stall:
            return stall["frozen"] in watchdog.frozen
        beats = [beat for _, beat in sorted(watchdog.beats.items())]
        if [[beat.step, beat.phase] for beat in beats] != stall["beats"]:
            return False
        if "seconds" in stall and watchdog.silence >= stall["seconds"]:
            self._stalls.remove(stall)
            Path(stall["release"]).touch()
            return False
        return all(is_blocked(beat.pid) for beat in beats)


def is_blocked(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_SLEEPING
    except psutil.NoSuchProcess:
        return False


def run_launcher(stalls):
    clock = StallClock(json.loads(stalls))
    watch.Watchdog = clock.new_watchdog
    return launcher.main(clock)


def run_agent(command):
    """Report every step. At the usual two per second, their number would depend on timing."""
    update_step = Relay._update_step

    def update_and_flush(relay, rank):
        update_step(relay, rank)
        relay.updates.flush()

    Relay._update_step = update_and_flush
    return agent.main(command)


def run_dsjob(stalls, argv):
    """Run the CLI, with this script in place of the runtime's entry point."""
    start = Children.start

    def start_through_this_script(children, command, *args, **kwargs):
        python, isolated, runtime, *arguments = command
        assert Path(runtime).name == "dsjob_runtime"
        return start(children, [python, isolated, __file__, stalls, *arguments], *args, **kwargs)

    Children.start = start_through_this_script
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    stalls, program, *arguments = sys.argv[1:]
    if program == "launcher":
        sys.exit(run_launcher(stalls))
    if program == "agent":
        sys.exit(run_agent(arguments))
    run_dsjob(stalls, [program, *arguments])
