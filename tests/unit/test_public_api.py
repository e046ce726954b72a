"""The public API stays compatible with the last release, which public_api.json describes.

The snapshot lists facts about each public name. New names and facts pass. A missing one fails, and
so does a new "requires" fact on a released name. Help texts and messages are not pinned.

At a release, update the snapshot with `python -m tests.unit.test_public_api`. Its "identifiers"
section is maintained by hand.
"""

import ast
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import re
import sys
import tomllib
import typing
from pathlib import Path

import pytest
import typer
import yaml
from typer.testing import CliRunner

from deepspeed_trainer.checkpoint.state import RunState
from dsjob_runtime.wire import exits
from dsjob_runtime.wire.report import Report
from tests.commands import run_command
from tests.helpers import ROOT, job

SNAPSHOT = Path(__file__).with_name("public_api.json")
RELEASED = json.loads(SNAPSHOT.read_text())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PACKAGES = ("deepspeed_operator", "deepspeed_trainer", "dsjob_runtime")
MODULES = (
    "deepspeed_operator.client",
    "deepspeed_trainer.contracts",
    "deepspeed_trainer.workloads.bert.architecture",
    "deepspeed_trainer.workloads.vlm.exports",
    "dsjob_runtime.failures",
    "dsjob_runtime.job",
)
# Members of public classes that only dsjob itself uses.
INTERNAL = {
    "Client": {"connection"},
    "Status": {"as_given", "but", "cel", "changed", "in_phase", "require_one", "with_run"},
}


def incompatibilities(released, current):
    for name, facts in released.items():
        if name not in current:
            yield f"{name} was removed"
            continue
        for fact in sorted(set(facts) ^ set(current[name])):
            is_requirement = fact.startswith("requires ")
            if fact in facts and not is_requirement:
                yield f"{name} lost: {fact}"
            elif fact not in facts and is_requirement:
                yield f"{name} now {fact}"


def cli_app():
    return importlib.metadata.EntryPoint("dsjob", PROJECT["scripts"]["dsjob"], "").load()


def dsjob(*arguments):
    return CliRunner().invoke(cli_app(), list(map(str, arguments)))


def default_fact(value):
    """Only plain values are compared, since the repr of any other is not stable."""
    return [f"default {value!r}"] if type(value) in (bool, int, float, str, list) else []


def choice_facts(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return [f"allows {value}" for value in typing.get_args(annotation)]
    return [fact for inner in typing.get_args(annotation) for fact in choice_facts(inner)]


# Each describe_* function yields pairs of a name and its facts.


def describe_crd():
    crd = yaml.safe_load((ROOT / "crds/deepspeedjobs.yaml").read_text())["spec"]
    names = crd["names"]
    yield crd["group"], [crd["scope"], names["kind"], names["plural"], *names["shortNames"]]
    for version in crd["versions"]:
        columns = [f"column {column['name']}" for column in version["additionalPrinterColumns"]]
        yield version["name"], [*version["subresources"], *columns]
        for name in ("spec", "status"):
            yield from describe_schema(
                name, version["schema"]["openAPIV3Schema"]["properties"][name]
            )


def describe_schema(path, schema):
    facts = [schema.get("type", "any"), *(f"allows {value}" for value in schema.get("enum", []))]
    if schema.get("type") == "number" and path.startswith("spec"):
        facts.append("integer")  # a manifest's integer is still valid there
    if schema.get("x-kubernetes-preserve-unknown-fields"):
        facts.append("allows any field")
    if "enum" in schema:
        facts.append("requires an allowed value")
    yield path, facts + [f"requires {name}" for name in schema.get("required", [])]
    for name, field in schema.get("properties", {}).items():
        yield from describe_schema(f"{path}.{name}", field)
    for key in ("items", "additionalProperties"):
        if key in schema:
            yield from describe_schema(f"{path}[]", schema[key])


def describe_defaults():
    """The CRD stores no defaults, so they come from the JSON Schema."""
    root = json.loads(dsjob("validate", "--schema").stdout)

    def walk(path, schema, inherited=None):
        default = schema.get("default") if inherited is None else inherited
        schema = schema.get("anyOf", [schema])[0]
        schema = root["$defs"][schema["$ref"].split("/")[-1]] if "$ref" in schema else schema
        if facts := default_fact(default):
            yield path, facts
        for name, field in schema.get("properties", {}).items():
            yield from walk(f"{path}.{name}", field, (default or {}).get(name))
        if "items" in schema:
            yield from walk(f"{path}[]", schema["items"])

    return walk("spec", root["properties"]["spec"])


def describe_cli():
    main = typer.main.get_command(cli_app())
    for name, command in {"dsjob": main, **main.commands}.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        annotations = typing.get_type_hints(command.callback)
        required = []
        for parameter in command.params:
            is_argument = parameter in arguments
            label = f"argument {arguments.index(parameter)}" if is_argument else parameter.opts[0]
            facts = [] if is_argument else [*parameter.opts[1:], *parameter.secondary_opts]
            facts.append("flag" if getattr(parameter, "is_flag", False) else "takes a value")
            facts += choice_facts(annotations.get(parameter.name))
            if parameter.multiple or parameter.nargs == -1:
                facts.append("repeats")
            if parameter.required:
                required.append(f"requires {label}")
            yield f"{name} {label}", facts + default_fact(parameter.default)
        yield name, required


def describe_chart():
    def walk(path, value):
        is_versioned = path.endswith(".image")
        yield path, [] if is_versioned else default_fact(value)
        for key, inner in value.items() if isinstance(value, dict) else ():
            yield from walk(f"{path}.{key}", inner)

    return walk("", yaml.safe_load((ROOT / "charts/dsjob/values.yaml").read_text()))


def describe_package():
    yield "scripts", list(PROJECT["scripts"])
    for extra, requirements in PROJECT["optional-dependencies"].items():
        yield f"dsjob[{extra}]", [re.match(r"[\w.-]+", text)[0].lower() for text in requirements]


def describe_formats():
    """A checkpoint manifest's `state`, and what the operator reads from an older job's pods."""

    def walk(path, annotation):
        if typing.get_origin(annotation) is typing.Literal:
            yield path, choice_facts(annotation)
        elif dataclasses.is_dataclass(annotation):
            fields = dataclasses.fields(annotation)
            missing = dataclasses.MISSING
            required = [f for f in fields if f.default is missing and f.default_factory is missing]
            yield path, [f.name for f in fields] + [f"requires {f.name}" for f in required]
            for name, inner in typing.get_type_hints(annotation).items():
                yield from walk(f"{path}.{name}", inner)
        else:
            for inner in typing.get_args(annotation):
                yield from walk(path, inner)

    yield from walk("state", RunState)
    yield from walk("report", Report)
    yield "pod exit codes", [str(code) for name, code in vars(exits).items() if name.isupper()]


def describe_module(module_name, names):
    module = importlib.import_module(module_name)
    values = {name: getattr(module, name) for name in names if hasattr(module, name)}
    classes = {name: value for name, value in values.items() if inspect.isclass(value)}
    for name, value in values.items():
        if name in classes:
            yield from describe_class(name, value, classes | {"Exception": Exception})
        elif inspect.isfunction(value):
            yield name, signature_facts(value)
        elif isinstance(value, tuple):
            yield name, [f"has {item}" for item in value]
        else:
            is_identifier = isinstance(value, str) and " " not in value
            yield name, [f"is {value}"] if is_identifier else []


def describe_class(name, cls, known_classes):
    bases = [base for base in cls.__mro__ if base.__module__.startswith(PACKAGES)]
    facts = [f"is {n}" for n, base in known_classes.items() if base in cls.__mro__[1:]]
    facts += [f"requires {method}()" for method in sorted(getattr(cls, "__abstractmethods__", []))]
    is_record = dataclasses.is_dataclass(cls) or issubclass(cls, tuple)
    if is_record and cls.__base__ in (object, tuple):  # a library's base class has its own fields
        facts += signature_facts(cls)
    members = set()
    for base in bases:
        members |= {*vars(base), *inspect.get_annotations(base)}
        members |= set(re.findall(r"self\.(\w+)", inspect.getsource(base)))
    for member in sorted(members - INTERNAL.get(name, set())):
        value = inspect.getattr_static(cls, member, None)
        if member.startswith(("_", "model_config")) and member not in ("__init__", "__len__"):
            continue
        if not inspect.isfunction(value):
            facts.append(f".{member}")
        elif is_handwritten(value):
            yield f"{name}.{member}", signature_facts(value)
    yield name, facts


def is_handwritten(function):
    """Return whether it is in dsjob's source, and not from a library or a dataclass."""
    has_file = inspect.unwrap(function).__code__.co_filename.endswith(".py")
    return has_file and function.__module__.startswith(PACKAGES)


def signature_facts(function):
    facts = []
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, parameter in enumerate(parameters):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            facts.append(parameter.kind.description)
            continue
        facts.append(parameter.name)
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.append(f"{parameter.name} at {position}")
        if parameter.default is parameter.empty:
            facts.append(f"requires {parameter.name}")
        facts += [f"{parameter.name} {fact}" for fact in default_fact(parameter.default)]
    return facts


SURFACES = {
    "crd": describe_crd,
    "defaults": describe_defaults,
    "cli": describe_cli,
    "chart": describe_chart,
    "package": describe_package,
    "formats": describe_formats,
}


@pytest.mark.parametrize("surface", SURFACES)
def test_a_surface_is_compatible(surface):
    assert list(incompatibilities(RELEASED[surface], dict(SURFACES[surface]()))) == []


@pytest.mark.parametrize("module", MODULES)
def test_a_module_is_compatible(module):
    names = [name for name in RELEASED[module] if "." not in name]
    assert list(incompatibilities(RELEASED[module], dict(describe_module(module, names)))) == []


@functools.cache
def string_literals():
    """Return the string literals in each source file, without docstrings."""
    literals = {}
    for path in [*ROOT.glob("operator/**/*.py"), *ROOT.glob("trainer/**/*.py")]:
        nodes = list(ast.walk(ast.parse(path.read_text())))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        constants = [n.value for n in nodes if isinstance(n, ast.Constant) and n not in docstrings]
        literals[path] = {value for value in constants if isinstance(value, str)}
    return literals


@pytest.mark.parametrize("kind", ["reasons", "variables"])
def test_an_identifier_is_still_in_the_source(kind):
    assert set(RELEASED["identifiers"][kind]) - set().union(*string_literals().values()) == set()


def test_a_metric_is_still_defined_by_an_exporter():
    defined = set()
    for path, literals in string_literals().items():
        if "prometheus_client" in path.read_text():
            prefixes = ["", *(text for text in literals if re.fullmatch(r"dsjob_\w*_", text))]
            defined |= {prefix + text for prefix in prefixes for text in literals}
    assert set(RELEASED["identifiers"]["metrics"]) - defined == set()


def test_the_entry_points_exist(tmp_path):
    for module in ("deepspeed_trainer.__main__", "deepspeed_trainer.__warm__"):
        assert importlib.util.find_spec(module)
    run_command([sys.executable, "-m", "dsjob_runtime", "install", tmp_path])
    assert (tmp_path / "dsjob_runtime/__main__.py").exists()


def test_the_exit_codes_and_the_json_output_of_the_cli(tmp_path):
    valid, invalid = tmp_path / "valid.yaml", tmp_path / "invalid.yaml"
    valid.write_text(json.dumps(job(command=["true"])))
    invalid.write_text(json.dumps(job(command=["true"], workers=0)))

    assert dsjob("validate", valid).exit_code == 0
    assert dsjob("validate", invalid).exit_code == 1
    assert dsjob("run", invalid).exit_code == 2
    assert dsjob("validate", "--no-such-flag").exit_code == 2
    (row,) = json.loads(dsjob("validate", invalid, "-o", "json").stdout)
    assert row.keys() >= {"file", "valid", "problems"}


@pytest.mark.parametrize(
    ("changed", "problems"),
    [
        (lambda a, b=1, c=2, *, d=3: None, []),
        (lambda a=0, b=1: None, []),
        (lambda a, b=2: None, ["f lost: b default 1"]),
        (lambda a, c=2, b=1: None, ["f lost: b at 1"]),
        (lambda a, b=1, *, c: None, ["f now requires c"]),
        (None, ["f was removed"]),
    ],
)
def test_only_incompatible_changes_are_reported(changed, problems):
    released = {"f": signature_facts(lambda a, b=1: None)}
    current = {"f": signature_facts(changed)} if changed else {}
    assert list(incompatibilities(released, current)) == problems


def offered_names(module_name):
    """Return a module's `__all__`, or else the public names that it defines."""
    module = importlib.import_module(module_name)
    tree = ast.parse(inspect.getsource(module))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
    imported = {node.asname or node.name.split(".")[0] for node in imports}
    defined = [name for name in vars(module) if not name.startswith("_") and name not in imported]
    return getattr(module, "__all__", defined)


def write_snapshot():
    sections = {"identifiers": RELEASED["identifiers"]}
    sections |= {surface: dict(describe()) for surface, describe in SURFACES.items()}
    sections |= {module: dict(describe_module(module, offered_names(module))) for module in MODULES}
    blocks = []
    for section, names in sections.items():  # one line per name, for readable diffs
        lines = [f"{json.dumps(name)}: {json.dumps(facts)}" for name, facts in names.items()]
        blocks.append(f'"{section}": {{\n  ' + ",\n  ".join(lines) + "\n}")
    SNAPSHOT.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    write_snapshot()
