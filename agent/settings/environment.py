"""Settings from variables: ours, then NVIDIA's."""

import os
import re
from functools import reduce
from typing import Any

from pydantic_settings import BaseSettings, EnvSettingsSource

from agent.model.text import nearest
from agent.settings.core import ENV_PREFIX
from agent.settings.keys import Layer, leaves, variable
from agent.settings.upstream import ALIASES

# Kubernetes adds these for every Service whose name starts with `gpu-agent`.
_SERVICE_LINK = re.compile(r"_SERVICE_(HOST|PORT)|_PORT_\d+_(TCP|UDP|SCTP)")


def read_ours(model: type[BaseSettings], unloaded: frozenset[str]) -> Layer:
    layer = Layer()
    given = EnvSettingsSource(model)()
    keys = [key for key, _ in leaves(model)]
    for key in keys:
        if (value := reduce(_inside, key, given)) is not None:
            layer.give(key, value, variable(key))

    names = set(map(variable, keys))
    unchecked = tuple(f"{variable((plugin,))}__" for plugin in unloaded)
    for name, text in sorted(os.environ.items()):
        upper = name.upper()
        if not upper.startswith(ENV_PREFIX) or upper in names or upper.startswith(unchecked):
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
        elif alias.switch:
            layer.give(alias.key, text or "false", name)
        elif text or name == "KUBELET_SOCKET":
            layer.give(alias.key, text, name)
    return layer


def _inside(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else None
