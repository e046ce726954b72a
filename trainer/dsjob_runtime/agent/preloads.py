"""What a spare can import ahead for a command, without changing what the command does.

That is the heavy packages which it imports before it runs any code of its own: such code might set
a variable that they read.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from dsjob_runtime.commands import PYTHON

# None of these reads a rank's variables, starts a thread or takes a GPU when it is imported.
HEAVY = ("accelerate", "deepspeed", "numpy", "pandas", "peft", "scipy", "torch", "transformers")
HOOK = "__warm__"  # a module of a package that is run by -m, imported in place of our guesses

_HARMLESS_FLAGS = ("-u", "-B", "-O", "-OO")
_SETS_VARIABLES = re.compile(rb"environ(\[[^]]*\] *=[^=]|\.setdefault|\.update)|putenv")


@dataclass(frozen=True)
class Preload:
    interpreter: list[str]
    arguments: list[str]  # from the script, -m or -c on
    first_path: str  # what a cold start puts first on sys.path
    imports: list[str]  # as `module` or `module:name`


def plan_preload(command: Sequence[str], environment: Mapping[str, str]) -> Preload | None:
    """None if the command is no plain Python one, or has nothing to gain."""
    if not PYTHON.fullmatch(os.path.basename(command[0])) or environment.get("PYTHONSAFEPATH"):
        return None
    count = next((n for n, word in enumerate(command) if n and word not in _HARMLESS_FLAGS), 0)
    arguments = list(command[count:]) if count else [""]
    first = {"-c": "", "-m": os.getcwd()}.get(arguments[0])
    first = os.path.dirname(os.path.realpath(arguments[0])) if first is None else first
    reader = _Reader([first or ".", *filter(None, environment.get("PYTHONPATH", "").split(":"))])
    try:
        match arguments:
            case ["-c", code, *_]:
                reader.read(code, "")
            case ["-m", module, *_] if reader.file(f"{module}.{HOOK}"):
                reader.imports.append(f"{module}.{HOOK}")
            case ["-m", module, *_]:
                reader.follow(f"{module}.__main__", own=True)
            case [script, *_] if not script.startswith("-"):
                reader.read(Path(script).read_bytes(), "")
    except (_RunsCode, OSError, SyntaxError, ValueError, RecursionError):
        pass  # what was found up to there still holds
    imports = list(dict.fromkeys(reader.imports))
    return Preload(list(command[:count]), arguments, first, imports) if imports else None


class _RunsCode(Exception):
    pass


class _Reader:
    def __init__(self, own_folders: list[str]) -> None:
        self.imports: list[str] = []
        self._own_folders = own_folders
        self._seen: set[str] = set()

    def read(self, source: str | bytes, package: str) -> None:
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for module, name in _imported(statement, package):
                    self._import(module, name, relative=bool(getattr(statement, "level", 0)))
            elif not _is_inert(statement):
                raise _RunsCode

    def follow(self, module: str, own: bool) -> None:
        """Through its packages to the module itself, as an import would."""
        parts = module.split(".")
        for name in (".".join(parts[:n]) for n in range(1, len(parts) + 1)):
            if name not in self._seen and (file := self.file(name)):
                self._seen.add(name)
                if own:
                    is_package = file.name == "__init__.py"
                    self.read(file.read_bytes(), name if is_package else name.rpartition(".")[0])
                elif _SETS_VARIABLES.search(file.read_bytes()):
                    raise _RunsCode

    def file(self, module: str) -> Path | None:
        folders, origin = [*self._own_folders, *sys.path], None
        for part in module.split("."):
            if not (spec := PathFinder.find_spec(part, folders)):
                return None
            folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
            origin = spec.origin
        return Path(origin) if origin and origin.endswith(".py") else None

    def _import(self, module: str, name: str | None, relative: bool) -> None:
        top = module.partition(".")[0]
        own = relative or PathFinder.find_spec(top, self._own_folders)
        if top in HEAVY and not own:
            self.imports.append(f"{module}:{name}" if name else module)
        elif own or top not in sys.stdlib_module_names:
            self.follow(f"{module}.{name}" if name else module, bool(own))


def _imported(
    statement: ast.Import | ast.ImportFrom, package: str
) -> Iterator[tuple[str, str | None]]:
    for alias in statement.names:
        if isinstance(statement, ast.Import):
            yield alias.name, None
        else:
            base = package.rsplit(".", statement.level - 1)[0] if statement.level else ""
            module = ".".join(filter(None, [base, statement.module]))
            yield module, None if alias.name == "*" else alias.name


def _is_inert(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return True
    simple = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
    acts = (ast.Call, ast.Subscript, ast.Attribute)
    return simple and not any(isinstance(node, acts) for node in ast.walk(statement))
