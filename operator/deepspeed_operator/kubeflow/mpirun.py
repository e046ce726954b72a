"""The program that an MPIJob's launcher gives to mpirun."""

import os
import re
import shlex
from dataclasses import dataclass, field

# The options of Open MPI, MPICH and Intel MPI, without their dashes, by their number of values.
_OPTIONS = (
    "allow-run-as-root oversubscribe tag-output timestamp-output display-map display-allocation "
    "report-bindings merge-stderr-to-stdout use-hwthread-cpus nooversubscribe pernode v verbose q "
    "quiet l prepend-rank genvall envall enable-x disable-x",
    "n np c N npernode ppn perhost x H host hosts hostfile machinefile f bind-to map-by rank-by "
    "wdir wd prefix path output-filename output display report-pid iface launcher bootstrap "
    "genvlist envlist timeout",
    "mca gmca prtemca pmixmca env genv",
)
_VALUES = {name: count for count, names in enumerate(_OPTIONS) for name in names.split()}
_NEEDLESS = ("allow-run-as-root", "genvall", "envall", "oversubscribe")


class Unconvertible(Exception):
    pass


@dataclass
class Launch:
    command: list[str]
    ranks: int | None = None
    ranks_per_worker: int | None = None
    directory: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)


def without_shell(words: list[str]) -> list[str]:
    """`sh -c "a b"` as `a b`, where that is all that the shell does."""
    if len(words) == 3 and re.fullmatch(r"(.*/)?(ba|da|z)?sh -\w*c", " ".join(words[:2])):
        script = words[2].replace("\\\n", " ").strip().removeprefix("exec ")
        if not re.search(r"[;&|<>$`*?~#(){\n]|^\w+=", script):
            try:
                return shlex.split(script) or words
            except ValueError as error:
                raise Unconvertible(f"a shell could not read it: {error}") from error
    return words


def read_launch(words: list[str]) -> Launch:
    if os.path.basename(words[0]) not in ("mpirun", "mpiexec", "mpiexec.hydra"):
        if re.search(r"\b(mpirun|mpiexec|horovodrun)\b", " ".join(words)):
            raise Unconvertible(
                "it starts MPI from a script or a tool, and dsjob runs mpirun itself. Make it a "
                "plain `mpirun PROGRAM`, with what else it did in that program"
            )
        return Launch(words)
    launch = Launch(words[1:])
    while launch.command and launch.command[0].startswith("-"):
        given, has_value, value = launch.command.pop(0).partition("=")
        if (name := given.lstrip("-")) not in _VALUES:
            raise Unconvertible(f"can't tell where mpirun's option {given} ends. Take it out")
        count = _VALUES[name] - bool(has_value)
        values = [value] * bool(has_value) + launch.command[:count]
        if not (rest := launch.command[count:]):
            raise Unconvertible("mpirun is given no program")
        launch.command = rest
        if not _carry(launch, name, values):
            launch.dropped.append(" ".join([given, *values]))
    if not launch.command or ":" in launch.command:
        raise Unconvertible("mpirun must be given exactly one program")
    return launch


def _carry(launch: Launch, name: str, values: list[str]) -> bool:
    match name, values:
        case "n" | "np" | "c", [number] if number.isdecimal():
            launch.ranks = int(number)
        case "N" | "npernode" | "ppn" | "perhost", [number] if number.isdecimal():
            launch.ranks_per_worker = int(number)
        case "wdir" | "wd", [directory]:
            launch.directory = directory
        case "env" | "genv", [variable, value]:
            launch.variables[variable] = value
        case "x", [setting]:  # with no value it is the container's, which every rank gets anyway
            variable, has_value, value = setting.partition("=")
            launch.variables |= {variable: value} if has_value else {}
        case _:
            return name in _NEEDLESS
    return True
