"""Find the imports that a warm spare can do in advance without changing a command's behavior.

These are the heavy packages that the command imports before it runs any other code, since such code
might set an environment variable that they read.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path

from dsjob_runtime.rank.command import PYTHON

# None of these reads a rank's variables, starts a thread or initializes CUDA on import.
HEAVY = ("accelerate", "deepspeed", "numpy", "pandas", "peft", "scipy", "torch", "transformers")
WARM_MODULE = "__warm__"  # if a package run with -m has this module, it is the only preload

_HARMLESS_FLAGS = ("-u", "-B", "-O", "-OO")
_SETS_VARIABLES = re.compile(rb"environ(\[[^]]*\] *=[^=]|\.setdefault|\.update)|putenv")


@dataclass(frozen=True)
class Preload:
    """What a warm spare imports and later runs. spare/serve.py reads it as JSON."""

    interpreter: list[str]
    arguments: list[str]  # from the script, -m or -c on
    first_path: str  # what a cold start puts first on sys.path
    imports: list[str]  # as `module` or `module:name`


def plan_preload(command: Sequence[str], environment: Mapping[str, str]) -> Preload | None:
    """Return what to preload, or None if the command is not plain Python or has nothing to gain."""
    if not PYTHON.fullmatch(os.path.basename(command[0])) or environment.get("PYTHONSAFEPATH"):
        return None
    # Where the interpreter's flags end and the script, -m or -c begins.
    split = next(
        (n for n, argument in enumerate(command) if n and argument not in _HARMLESS_FLAGS), 0
    )
    arguments = list(command[split:]) if split else [""]
    if arguments[0] == "-c":
        first_path = ""
    elif arguments[0] == "-m":
        first_path = os.getcwd()
    else:
        first_path = os.path.dirname(os.path.realpath(arguments[0]))
    scanner = _ImportScanner(
        [first_path or ".", *filter(None, environment.get("PYTHONPATH", "").split(":"))]
    )
    try:
        match arguments:
            case ["-c", code, *_]:
                scanner.scan(code, "")
            case ["-m", module, *_] if scanner.file(f"{module}.{WARM_MODULE}"):
                scanner.imports.append(f"{module}.{WARM_MODULE}")
            case ["-m", module, *_]:
                scanner.follow(f"{module}.__main__", is_user_code=True)
            case [script, *_] if not script.startswith("-"):
                scanner.scan(Path(script).read_bytes(), "")
    except (_RunsCode, OSError, SyntaxError, ValueError, RecursionError):
        pass  # the imports found so far are still safe to preload
    imports = list(dict.fromkeys(scanner.imports))
    return Preload(list(command[:split]), arguments, first_path, imports) if imports else None


class _RunsCode(Exception):
    """The scan reached code that might affect later imports."""


class _ImportScanner:
    """Collects heavy imports statically, following the user's own modules."""

    def __init__(self, user_paths: list[str]) -> None:
        self.imports: list[str] = []
        self._user_paths = user_paths
        self._seen: set[str] = set()

    def scan(self, source: str | bytes, package: str) -> None:
        for statement in ast.parse(source).body:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                for module, name in _imported(statement, package):
                    self._import(module, name, relative=bool(getattr(statement, "level", 0)))
            elif not _is_inert(statement):
                raise _RunsCode

    def follow(self, module: str, is_user_code: bool) -> None:
        """Scan a module's parent packages and then the module, in import order."""
        parts = module.split(".")
        for name in (".".join(parts[:n]) for n in range(1, len(parts) + 1)):
            if name not in self._seen and (file := self.file(name)):
                self._seen.add(name)
                if is_user_code:
                    is_package = file.name == "__init__.py"
                    self.scan(file.read_bytes(), name if is_package else name.rpartition(".")[0])
                elif _SETS_VARIABLES.search(file.read_bytes()):
                    raise _RunsCode

    def file(self, module: str) -> Path | None:
        """Return a module's source file without importing it."""
        folders, origin = [*self._user_paths, *sys.path], None
        for part in module.split("."):
            if not (spec := PathFinder.find_spec(part, folders)):
                return None
            folders = [str(Path(folder, part)) for folder in folders if Path(folder, part).is_dir()]
            origin = spec.origin
        return Path(origin) if origin and origin.endswith(".py") else None

    def _import(self, module: str, name: str | None, relative: bool) -> None:
        top = module.partition(".")[0]
        is_user_code = relative or PathFinder.find_spec(top, self._user_paths)
        if top in HEAVY and not is_user_code:
            self.imports.append(f"{module}:{name}" if name else module)
        elif is_user_code or top not in sys.stdlib_module_names:
            self.follow(f"{module}.{name}" if name else module, bool(is_user_code))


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
    """Return whether the statement is assumed to have no side effect."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return True
    simple = isinstance(statement, ast.Expr | ast.Assign | ast.AnnAssign)
    effectful = (ast.Call, ast.Subscript, ast.Attribute)
    return simple and not any(isinstance(node, effectful) for node in ast.walk(statement))
