"""dcgm-exporter's counters file: `field, type, help` on each line. A bad line costs only itself."""

import csv
import re
from typing import cast

from agent.errors import UsageError
from agent.plugins.metrics.fields import FIELDS, Field, Kind, why_unknown
from agent.plugins.metrics.settings import MetricsSettings
from agent.settings.document import ConfigText

_DEFAULTS = {name: field for name, field in FIELDS.items() if field.default}


def chosen_fields(settings: MetricsSettings) -> tuple[dict[str, Field], list[str]]:
    """The fields to export, and what is wrong with the file."""
    fields, complaints = _DEFAULTS, list[str]()
    if settings.counters_file:
        try:
            fields, complaints = parse_counters(ConfigText.read(settings.counters_file))
        except UsageError as error:
            fields, complaints = {}, [str(error)]
        if not fields:
            fields = _DEFAULTS
            complaints.append(f"{settings.counters_file} gives no field, so the default ones are exported.")
    extra = (
        FIELDS if "all" in settings.extra_fields else {name: FIELDS[name] for name in settings.extra_fields}
    )
    return fields | {name: field for name, field in extra.items() if name not in fields}, complaints


def parse_counters(file: ConfigText) -> tuple[dict[str, Field], list[str]]:
    fields: dict[str, Field] = {}
    complaints = []
    for number, line in enumerate(re.split(r"\r\n?|\n", file.text), 1):
        name, kind, help_ = _cells(line)
        if (
            not name
            or name.startswith(("#", "sep="))
            or (not fields and "type" in kind and "DCGM_" not in name)
        ):
            continue  # a comment, or a spreadsheet's heading
        field = FIELDS.get(name := name.upper())
        kinds = ("label",) if field and field.kind == "label" else ("gauge", "counter", "label")
        if field is None:
            complaints.append(f"{file.name}:{number}: {name[:80]} {why_unknown(name[:80])}")
        elif kind not in kinds or (kind == "label" and name.startswith("DCGM_EXP")):
            complaints.append(f"{file.name}:{number}: {name} has the type {kind[:20]!r}. Write {field.kind}.")
        elif name in fields:
            complaints.append(f"{file.name}:{number}: {name} is listed twice. Keep one line.")
        else:
            fields[name] = field._replace(kind=cast(Kind, kind), help=help_ or field.help)
    return fields, complaints


def _cells(line: str) -> tuple[str, str, str]:
    """Spreadsheets also separate by semicolons and tabs. Help text may hold any of them."""
    separator = (re.search(r"[,;\t]", line) or ",")[0]
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        cells = [line]
    name, kind, *help_ = [*(cell.strip() for cell in cells), "", ""]
    return name, kind.lower(), f"{separator} ".join(filter(None, help_))
