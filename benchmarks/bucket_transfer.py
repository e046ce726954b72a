"""Saving and loading a checkpoint in S3 against `rclone copy`, and the stall against a folder's.

It starts SeaweedFS on loopback, and two ranks of itself. Its argument is the number of layers.
"""

import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.checkpoint_stall import TRAIN
from benchmarks.ranks import run_and_engine, run_on_ranks
from benchmarks.summary import compare, spread
from deepspeed_trainer.checkpoint.saver import Saver
from deepspeed_trainer.communicator import Communicator
from deepspeed_trainer.env import RankEnv
from deepspeed_trainer.job import open_run
from deepspeed_trainer.storage.locations import open_storage
from deepspeed_trainer.training.step import Flags, Stepper
from tests import s3
from tests.cluster import clusters

ROUNDS = 3
COPY = f"{s3.BUCKET}/rclone"


def rclone():
    """Return the program, and install it if necessary."""
    folder = clusters.CACHE / "rclone"
    if not (program := shutil.which("rclone", path=f"{os.environ['PATH']}:{folder}/bin")):
        clusters.run("micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", "rclone")
    return program or folder / "bin" / "rclone"


def rclone_copy(source, target):
    settings = {
        "RCLONE_S3_PROVIDER": "SeaweedFS",
        "RCLONE_S3_ENDPOINT": os.environ["AWS_ENDPOINT_URL"],
        "RCLONE_S3_ACCESS_KEY_ID": os.environ["AWS_ACCESS_KEY_ID"],
        "RCLONE_S3_SECRET_ACCESS_KEY": os.environ["AWS_SECRET_ACCESS_KEY"],
    }
    subprocess.run([rclone(), "copy", "--config=", source, target], env=settings, check=True)


def rank_main():
    comm = Communicator(RankEnv.from_environ())
    TRAIN["gpt"]["model"]["layers"] = int(os.environ["LAYERS"])
    run, engine = run_and_engine(TRAIN | {"parallel": {"zero": 3}}, comm)
    env = dataclasses.replace(run.env, output_url=f"s3://{s3.BUCKET}/run")
    remote = open_run(run.config, env, comm)
    to_folder, to_bucket = (
        Saver(config=r.config, env=r.env, comm=comm, engine=engine, checkpoints=r.checkpoints)
        for r in (run, remote)
    )
    stepper = Stepper(run, engine)
    stepper.sync_state(Flags())
    stepper.train_step()
    downloads = run.env.output_dir / "downloads"

    def timed(action):
        comm.run_on_rank_zero(os.sync)  # so that nobody pays for an earlier write
        began = time.monotonic()
        action()
        return max(comm.all_gather(time.monotonic() - began))

    def stall_and_total(saver):
        stalls = []

        def save():
            began = time.monotonic()
            saver.save(run.state, background=True)
            stalls.append(time.monotonic() - began)
            saver.wait()

        total = timed(save)
        return max(comm.all_gather(stalls[0])), total

    def load():
        remote.checkpoints.load(engine, remote.checkpoints.find_latest())

    def copy(source, target):
        return timed(lambda: comm.run_on_rank_zero(lambda: rclone_copy(source, target)))

    def one_round():
        seconds = {}
        seconds["folder"], _ = stall_and_total(to_folder)
        seconds["bucket"], seconds["save"] = stall_and_total(to_bucket)
        seconds["rclone up"] = copy(run.checkpoints.latest.local_path(), f":s3:{COPY}")
        seconds["load"] = timed(load)
        seconds["rclone down"] = copy(f":s3:{COPY}", downloads)
        if comm.rank == 0:
            shutil.rmtree(downloads)
            open_storage(f"s3://{COPY}").remove_all()
        return seconds

    _, *rounds = (one_round() for _ in range(ROUNDS + 1))
    if comm.rank == 0:
        size = sum(info.size for info in remote.checkpoints.latest.files().values())
        print(f"A checkpoint of {size / 1e9:.2f} GB")
        for ours, theirs in (("save", "rclone up"), ("load", "rclone down")):
            rate = spread([seconds[theirs] / seconds[ours] for seconds in rounds])
            print(f"{compare(rounds, ours, theirs)}; of rclone's rate: {rate}")
        print("Stall:", compare(rounds, "bucket", "folder"))


def main():
    rclone()
    with (
        tempfile.TemporaryDirectory() as folder,
        s3.running(Path(folder), volume_megabytes=2048) as endpoint,
    ):
        layers = sys.argv[1] if sys.argv[1:] else str(TRAIN["gpt"]["model"]["layers"])
        os.environ.update(s3.environment(endpoint), LAYERS=layers)
        run_on_ranks("benchmarks.bucket_transfer", rank_main, metrics={"hook": False})


if __name__ == "__main__":
    rank_main() if "RANK" in os.environ else main()
