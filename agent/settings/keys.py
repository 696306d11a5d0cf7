"""A setting's key, such as `("driver", "dev_root")`, and the ways in which it is spelled."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.alias_generators import to_camel
from pydantic.fields import FieldInfo

from agent.model.text import nearest
from agent.settings.core import ENV_PREFIX

Key = tuple[str, ...]
Place = tuple[str | int, ...]
"""A key, or something inside a setting that is a list."""


@dataclass(slots=True)
class Layer:
    """What one source says."""

    values: dict[Key, Any] = field(default_factory=dict)
    origins: dict[Place, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def give(self, key: Key, value: Any, origin: str) -> None:
        self.values[key] = value
        self.origins[key] = origin


def leaves(model: type[BaseModel], above: Key = ()) -> Iterator[tuple[Key, FieldInfo]]:
    for name, info in model.model_fields.items():
        if isinstance(info.annotation, type) and issubclass(info.annotation, BaseModel):
            yield from leaves(info.annotation, (*above, name))
        else:
            yield (*above, name), info


def model_inside(annotation: Any) -> type[BaseModel] | None:
    """For `tuple[Entry, ...]` or `Entry | None`, the model `Entry`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(model_inside, get_args(annotation))), None)


def variable(key: Key) -> str:
    return ENV_PREFIX + "__".join(key).upper()


def dotted(key: Key) -> str:
    """As in the config file and in the chart."""
    return ".".join(map(to_camel, key))


def misspelt_toggle(name: str) -> bool:
    """A plugin that is off has unknown keys, but a typo in `enabled` may be why it is off."""
    return nearest(name, ["enabled"], cutoff=0.8) is not None


def folded(name: str) -> str:
    """`devRoot`, `dev_root` and `DevRoot` are one name."""
    return name.lower().replace("_", "").replace("-", "")
