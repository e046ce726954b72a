"""Format jobs, tables and numbers for output."""

import json
from collections.abc import Sequence
from typing import Any

import typer

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))
MISSING = "-"


def print_data(data: Any, output_format: str) -> None:
    typer.echo(
        json.dumps(data, indent=2) if output_format == "json" else as_yaml(data).removesuffix("\n")
    )


def as_yaml(data: Any) -> str:
    import yaml

    from deepspeed_operator.api.yaml_io import Dumper

    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True, width=100)


def print_jobs(bodies: list[dict[str, Any]], output_format: str, as_list: bool = False) -> None:
    """Print jobs as kubectl does: their names, or one object, or a List."""
    if output_format == "name":
        for body in bodies:
            typer.echo(f"deepspeedjob.dsjob.io/{body['metadata']['name']}")
        return
    items = [
        body | {"metadata": _without_managed_fields(body.get("metadata", {}))} for body in bodies
    ]
    job_list = {"apiVersion": "v1", "kind": "List", "items": items}
    print_data(items[0] if len(items) == 1 and not as_list else job_list, output_format)


def table(rows: Sequence[dict[str, str]]) -> str:
    """Format rows as plain columns, like kubectl's, so that awk can parse them."""
    lines = [{heading: heading for heading in rows[0]}, *rows]
    widths = {heading: max(len(line[heading]) for line in lines) for heading in rows[0]}
    return "\n".join(
        "  ".join(text.ljust(widths[heading]) for heading, text in line.items()).rstrip()
        for line in lines
    )


def format_number(value: float | None, spec: str = ".4g") -> str:
    return MISSING if value is None else format(value, spec)


def duration(seconds: float | None) -> str:
    """Format a duration in its two largest units, such as 3h20m."""
    if seconds is None:
        return MISSING
    left, parts = max(0, round(seconds)), list[str]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2]) or "0s"


def size(count: float | None) -> str:
    """Format a number of bytes in Mi or Gi."""
    if count is None:
        return MISSING
    return f"{count / 2**30:,.1f}Gi" if count >= 2**30 else f"{count / 2**20:.0f}Mi"


def tflops(value: float | None) -> str:
    return format_number(value, ".0f" if value and value >= 100 else ".3g")


def _without_managed_fields(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if key != "managedFields"}
