"""The launcher's CPU time and memory in large jobs, on loopback.

The launcher and mpiexec are real. The agents are stand-ins that speak the real protocol, for 8
ranks with steps of 1 s, and start neither MPI's daemon nor a rank.
"""

import argparse
import asyncio
import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
import psutil

import dsjob_runtime
from deepspeed_operator.job_files import new_identity
from dsjob_runtime.agent.updates import UpdateSender
from dsjob_runtime.failures import Failure
from dsjob_runtime.host.ports import reserved_port
from dsjob_runtime.rank.records import PHASES, Beat, Step
from dsjob_runtime.retry import RetryPolicy
from dsjob_runtime.wire import codec
from dsjob_runtime.wire import protocol as p
from dsjob_runtime.wire.channel import connect, tls_context
from dsjob_runtime.wire.plan import IDENTITY_FILE, PLAN_VARIABLE, LauncherPlan

HOST, RANKS = "127.0.0.1", 8
CONTAINERD_OPEN_FILES = 1024
WARM_UP_UPDATES = 13  # fill the launcher's window of each rank's steps
FIGURES = {"loss": 2.345678, "learning_rate": 1e-4, "gradient_norm": 0.987654, "samples": 4.0}
FIGURES |= {"tokens": 16384.0, "flops": 4e14, "hardware_flops": 5e14, "peak_flops": 9.89e14}
FIGURES |= {"own_seconds": 0.3, "kept_seconds": 1234.5678, "device_bytes": 80 << 30}
FIGURES |= {"memory": {"host": 9 << 30, "device": 50 << 30, "device_peak": 70 << 30}}
FIGURES |= {"phases": dict.fromkeys(PHASES, 0.1234567)}


class Agent:
    def __init__(self, worker, channel):
        self.worker, self.channel = worker, channel
        self.updates = UpdateSender(channel.send)
        self.launched = asyncio.Event()
        self.is_training = False

    async def serve(self):
        send = self.channel.send
        send(p.Hello(self.worker, 1, HOST, 0, f"node-{self.worker}"))
        while command := await self.channel.receive(p.ToAgent):
            match command:
                case p.Prepare():
                    send(p.Prepared(29500))
                case p.LookFor():
                    send(p.Looked(True))
                case p.Start():
                    self.updates.seconds = command.update_seconds
                case p.RunDaemon():
                    self.is_training = True
                    self.launched.set()
                case p.Reap() | p.Stop():
                    self.is_training = False
                    self.updates.flush()
                    send(p.Done())

    def report(self, step):
        for rank in range(self.worker * RANKS, (self.worker + 1) * RANKS):
            self.updates.add(p.Stepped(rank, step))
            self.updates.add(p.Pulse(rank, Beat(1234, step.step, "training", 1.0)))


class Job:
    """A launcher with its agents, whose report is polled as the operator polls it."""

    def __init__(self, plan, process):
        self.plan, self.process = plan, psutil.Process(process.pid)
        self.agents, self.report, self.step = [], {}, 0

    async def run(self, tasks):
        context = tls_context(self.plan.job_files, server=False)
        while len(self.agents) < len(self.plan.workers):
            try:
                channel = await connect(HOST, self.plan.channel_port, context)
            except OSError:  # it is still starting
                await asyncio.sleep(0.1)
            else:
                self.agents.append(Agent(len(self.agents), channel))
                tasks.append(asyncio.create_task(self.agents[-1].serve()))
        tasks += [asyncio.create_task(self.train()), asyncio.create_task(self.poll())]
        await self.launched()

    async def train(self):
        began = time.monotonic()
        while True:
            self.step += 1
            step = Step(self.step, 1.0, **FIGURES)
            for agent in self.agents:
                if agent.is_training:
                    agent.report(step)
            await asyncio.sleep(began + self.step - time.monotonic())

    async def poll(self):
        async with aiohttp.ClientSession() as http:
            while True:
                async with http.get(f"http://{HOST}:{self.plan.report_port}/report") as response:
                    self.report = json.loads(await response.read())
                await asyncio.sleep(1)

    async def launched(self):
        for agent in self.agents:
            await asyncio.wait_for(agent.launched.wait(), 300)
            agent.launched.clear()

    def processes(self):
        """The launcher, mpiexec and its remote shells."""
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self):
        # A shell runs for less than a clock tick, which only schedstat shows.
        files = [Path(f"/proc/{process.pid}/schedstat") for process in self.processes()[1:]]
        living = sum(int(file.read_text().split()[0]) for file in files) / 1e9
        return sum(self.process.cpu_times()[:4]) + living

    def mebibytes(self):
        """The launcher's peak, and the others' share of memory now, with their page tables."""

        def kibibytes(process, file, field):
            text = Path(f"/proc/{process.pid}/{file}").read_text()
            return int(re.search(rf"^{field}:\s*(\d+)", text, re.MULTILINE)[1])

        launcher, *others = self.processes()
        sizes = [
            kibibytes(x, "smaps_rollup", "Pss") + kibibytes(x, "status", "VmPTE") for x in others
        ]
        return (kibibytes(launcher, "status", "VmHWM") + sum(sizes)) >> 10

    async def restart(self):
        """Return the CPU time from a rank's failure to the launch of the next attempt."""
        before = self.cpu_seconds()
        failure = Failure("ProgramError", "Rank 0 was killed", worker=0, rank=0)
        self.agents[0].channel.send(p.RankEnded(0, failure))
        await self.launched()
        await asyncio.sleep(1)
        return self.cpu_seconds() - before


async def measure(plan, process, seconds):
    job, tasks = Job(plan, process), []
    try:
        await job.run(tasks)
        period = max(1, job.agents[-1].updates.seconds)
        await asyncio.sleep(WARM_UP_UPDATES * period)
        before = job.cpu_seconds()
        await asyncio.sleep(seconds)
        cores = (job.cpu_seconds() - before) / seconds
        progress, lag = job.report["progress"], job.step - job.report["progress"]["step"]
        assert progress["samples_per_second"] == 4 * RANKS * len(job.agents), job.report
        assert job.report["restarts"] == 0, job.report
        restart = await job.restart()
        return cores, job.mebibytes(), restart, lag
    finally:
        for task in tasks:
            task.cancel()
        for agent in job.agents:
            agent.channel.close()


def run(workers, seconds):
    with (
        tempfile.TemporaryDirectory() as folder,
        reserved_port(HOST) as channel_port,
        reserved_port(HOST) as report_port,
    ):
        Path(folder, IDENTITY_FILE).write_text(new_identity())
        plan = LauncherPlan(
            generation=1,
            job_files=folder,
            scratch=folder,
            listen_host=HOST,
            channel_port=channel_port,
            report_port=report_port,
            last_report_path=f"{folder}/report.json",
            grace_seconds=0,
            ranks_per_worker=RANKS,
            workers=list(range(workers)),
            first_workers=workers,
            needs_shared_output=True,
            retry=RetryPolicy(3),
            hang_seconds=120,
        )
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        runtime = [sys.executable, "-I", Path(dsjob_runtime.__file__).parent]
        process = subprocess.Popen(
            ["prlimit", f"--nofile={CONTAINERD_OPEN_FILES}:", *runtime, "launcher"],
            env=os.environ | {PLAN_VARIABLE: codec.dumps(plan), "PATH": path},
            stdout=subprocess.DEVNULL,
        )
        try:
            return asyncio.run(measure(plan, process, seconds))
        finally:
            process.kill()
            process.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[128, 512, 1024, 2048])
    parser.add_argument("--seconds", type=int, default=24)
    arguments = parser.parse_args()
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    for workers in arguments.workers:
        cores, mebibytes, restart, lag = run(workers, arguments.seconds)
        print(
            f"{workers} workers: {cores:.2f} cores, {mebibytes} MiB, {restart:.1f} CPU-seconds a "
            f"restart; the reported step is {lag} behind",
            flush=True,
        )
