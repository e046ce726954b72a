"""Translate a `deepspeed train.py` or `torchrun train.py` command into each rank's command."""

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
# The options of DeepSpeed 0.20 and PyTorch 2.13, with - for _: first the flags, then the options
# that take a value. Most only control where ranks run.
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
_HONORED_OPTIONS = {"-m", "--module", "--no-python", "--no-local-rank", "--use-env", "--run-path"}
_LOCAL_RANK_OPTIONS = {"deepspeed": "--local_rank", "torch.distributed.launch": "--local-rank"}
_PER_WORKER = "or set spec.launch to perWorker, which runs the command as it is"


class CommandError(Exception):
    """The command can't be run once per rank."""


@dataclass(frozen=True)
class RankCommand:
    """The command line of a rank, without the launcher tool that wrapped it."""

    program: list[str]
    arguments: list[str] = field(default_factory=list)
    tool: str | None = None  # the launcher that the user's command names, such as torchrun
    local_rank_option: str | None = None
    unused: list[str] = field(default_factory=list)  # the tool's options that have no effect

    def argv(self, local_rank: int) -> list[str]:
        """Return the argument vector for one rank."""
        if self.local_rank_option:
            return [*self.program, f"{self.local_rank_option}={local_rank}", *self.arguments]
        return [*self.program, *self.arguments]


def parse_rank_command(command: Sequence[str]) -> RankCommand:
    """Return what each rank runs for `command`. A command with no launcher tool is unchanged."""
    name = os.path.basename(command[0])
    rest = list(command[1:])
    python = None
    if name in ("mpirun", "mpiexec"):
        raise CommandError(f"dsjob runs {name} itself, so give only the program and its arguments")
    if PYTHON.fullmatch(name):
        match rest[1:] if rest[:1] == ["-u"] else rest:
            case ["-m", module, *after] if "." in module:
                name, rest = module, after
                python = command[0]
    if not (tool := _TOOLS.get(name)):
        return RankCommand(list(command))

    options, (script, *arguments) = _split(tool, rest)
    if "--no-python" in options:
        program = [script]
    elif "-m" in options or "--module" in options:
        program = [python or _interpreter_of(command[0]), "-m", script]
    else:
        program = [python or _interpreter_of(command[0]), script]
    passes_local_rank = "--no-local-rank" not in options and "--use-env" not in options
    return RankCommand(
        program=program,
        arguments=arguments,
        tool=tool,
        local_rank_option=_LOCAL_RANK_OPTIONS.get(tool) if passes_local_rank else None,
        unused=[given for option, given in options.items() if option not in _HONORED_OPTIONS],
    )


def _split(tool: str, argv: list[str]) -> tuple[dict[str, str], list[str]]:
    """Return the tool's options (full name to given spelling), and the remaining arguments."""
    flags, with_value = map(str.split, _DEEPSPEED if tool == "deepspeed" else _TORCHRUN)
    options = {}
    while argv and argv[0].startswith("-"):
        given, has_value, _ = argv.pop(0).partition("=")
        if given == "--":
            break
        normalized = given.replace("_", "-")
        # Both tools accept an unambiguous prefix of an option's name.
        matches = [option for option in (*flags, *with_value) if option.startswith(normalized)]
        if normalized not in matches and len(matches) != 1:
            raise CommandError(f"can't run {tool} with {given}. Leave it out, {_PER_WORKER}")
        option = normalized if normalized in matches else matches[0]
        options[option] = given
        if option in with_value and not has_value:
            argv = argv[1:]
    if not argv:
        raise CommandError(f"{tool} is given no script to run")
    return options, argv


def _interpreter_of(tool: str) -> str:
    """Return the Python in the tool's shebang line, since an image may have several."""
    with contextlib.suppress(OSError), open(shutil.which(tool) or "", "rb") as file:
        if found := re.fullmatch(rb"#!(/\S*/python[\d.]*)\s*", file.readline(4096)):
            return os.fsdecode(found[1])
    return "python3"
