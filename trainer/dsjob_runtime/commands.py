"""A pasted `deepspeed train.py` or `torchrun train.py`, as the command of each rank."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field

PYTHON = re.compile(r"python(3(\.\d+)?)?")

_TOOLS = {
    "deepspeed": "deepspeed",
    "ds": "deepspeed",
    "deepspeed.launcher.runner": "deepspeed",
    "torchrun": "torchrun",
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
}
# The options of DeepSpeed 0.20 and PyTorch 2.13, with - for _. Most only say where ranks run.
_DEEPSPEED = (
    "--module --no-python --no-local-rank --no-ssh --no-ssh-check --force-multi --save-pid "
    "--bind-cores-to-rank -q --quiet",
    "-H --hostfile -i --include -e --exclude --num-nodes --num-gpus --num-accelerators "
    "--master-port --master-addr --node-rank --launcher --launcher-args --enable-each-rank-log "
    "--bind-core-list --ssh-port --log-level",
)
_TORCHRUN = (
    "-m --module --no-python --run-path --standalone --use-env",
    "--nnodes --nproc-per-node --rdzv-backend --rdzv-endpoint --rdzv-id --rdzv-conf --max-restarts "
    "--monitor-interval --start-method --event-log-handler --role --log-dir -r --redirects -t "
    "--tee --local-ranks-filter --duplicate-stdout-filters --duplicate-stderr-filters --node-rank "
    "--master-addr --master-port --local-addr --logs-specs --numa-binding --signals-to-handle "
    "--shutdown-timeout",
)
_PER_WORKER = "or set spec.launch to perWorker, which runs the command as it is"


class CommandError(Exception):
    pass


@dataclass(frozen=True)
class RankCommand:
    program: list[str]
    arguments: list[str] = field(default_factory=list)
    tool: str | None = None  # that would have started the ranks
    local_rank_option: str | None = None
    unused: list[str] = field(default_factory=list)  # the tool's options

    def words(self, local_rank: int) -> list[str]:
        own = [f"{self.local_rank_option}={local_rank}"] if self.local_rank_option else []
        return [*self.program, *own, *self.arguments]


def for_each_rank(command: Sequence[str]) -> RankCommand:
    name, rest, python = os.path.basename(command[0]), list(command[1:]), None
    if name in ("mpirun", "mpiexec"):
        raise CommandError(f"dsjob runs {name} itself, so give only the program and its arguments")
    if PYTHON.fullmatch(name):
        match rest[rest[:1] == ["-u"] :]:
            case ["-m", module, *after] if "." in module:
                name, rest, python = module, after, command[0]
    if not (tool := _TOOLS.get(name)):
        return RankCommand(list(command))

    options, (script, *arguments) = _split(tool, rest)
    is_module = not {"-m", "--module"}.isdisjoint(options)
    program = [python or _interpreter_of(command[0]), *["-m"] * is_module, script]
    local_rank = {"deepspeed": "--local_rank", "torch.distributed.launch": "--local-rank"}.get(tool)
    heeded = {"-m", "--module", "--no-python", "--no-local-rank", "--use-env", "--run-path"}
    return RankCommand(
        [script] if "--no-python" in options else program,
        arguments,
        tool,
        local_rank if {"--no-local-rank", "--use-env"}.isdisjoint(options) else None,
        [given for option, given in options.items() if option not in heeded],
    )


def _split(tool: str, words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The tool's options, each with its name as it was given, and the words from the script on."""
    switches, valued = map(str.split, _DEEPSPEED if tool == "deepspeed" else _TORCHRUN)
    options = {}
    while words and words[0].startswith("-"):
        given, has_value, _ = words.pop(0).partition("=")
        if given == "--":
            break
        spelt = given.replace("_", "-")
        # Both tools take the start of an option's name for the whole.
        fitting = [option for option in (*switches, *valued) if option.startswith(spelt)]
        if spelt not in fitting and len(fitting) != 1:
            raise CommandError(f"can't run {tool} with {given}. Leave it out, {_PER_WORKER}")
        options[option := spelt if spelt in fitting else fitting[0]] = given
        words = words[option in valued and not has_value :]
    if not words:
        raise CommandError(f"{tool} is given no script to run")
    return options, words


def _interpreter_of(tool: str) -> str:
    """An image may have several Pythons, and the tool would use its own."""
    with contextlib.suppress(OSError), open(shutil.which(tool) or "", "rb") as file:
        if found := re.fullmatch(rb"#!(/\S*/python[\d.]*)\s*", file.readline(4096)):
            return os.fsdecode(found[1])
    return "python3"
