"""Settings from variables: ours, then NVIDIA's."""

import os
import re
from functools import reduce
from typing import Any

from pydantic_settings import BaseSettings, EnvSettingsSource

from agent.model.text import nearest
from agent.settings.core import ENV_PREFIX
from agent.settings.keys import Layer, leaves, misspelt_toggle, variable
from agent.settings.upstream import ALIASES

# Kubernetes adds these for every Service whose name starts with `gpu-agent`.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")


def read_ours(model: type[BaseSettings], unloaded: frozenset[str]) -> Layer:
    layer = Layer()
    keys = [key for key, _ in leaves(model)]
    names = set(map(variable, keys))
    source = EnvSettingsSource(model)
    # A stray GPU_AGENT_LOG would replace its whole section, and GPU_AGENT_LOG__LEVEL__X would spoil a value.
    source.env_vars = {name: text for name, text in source.env_vars.items() if name.upper() in names}
    given = source()
    for key in keys:
        if (value := reduce(_inside, key, given)) is not None:
            layer.give(key, value, variable(key))

    unchecked = tuple(f"{variable((plugin,))}__" for plugin in unloaded)
    for name, text in sorted(os.environ.items()):
        upper = name.upper()
        if not upper.startswith(ENV_PREFIX) or upper in names:
            continue
        if upper.startswith(unchecked) and not misspelt_toggle(upper.partition("__")[2]):
            continue
        if not (_SERVICE_LINK.search(name) or text.startswith("tcp://")):
            guess = nearest(
                upper.removeprefix(ENV_PREFIX), (n.removeprefix(ENV_PREFIX) for n in names), cutoff=0
            )
            layer.warnings.append(
                f"{name} is not a setting, and has no effect. Did you mean {ENV_PREFIX}{guess}?"
            )
    return layer


def read_upstream() -> Layer:
    layer = Layer()
    for alias in ALIASES:
        name = next((name for name in alias.variables.split() if name in os.environ), None)
        if name is None:
            continue
        text = os.environ[name]
        if alias.setting is None:
            layer.warnings += [f"{name} is not needed, and has no effect."] if text else []
        else:
            layer.give(alias.key, "false" if alias.switch and not text else text, name)
    return layer


def _inside(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else None
