"""JSON Schemas of the settings, for editors and for the chart."""

from typing import Any

from pydantic import BaseModel
from pydantic.alias_generators import to_camel

from agent.settings.file import VERSION, Shape, file_shape

Schema = dict[str, Any]
_DRAFT = "http://json-schema.org/draft-07/schema#"


def settings_schema(model: type[BaseModel]) -> Schema:
    """With camelCase keys, and with nothing left to refer to."""
    schema = model.model_json_schema()
    inlined: Schema = _inline(schema, schema.get("$defs", {}))
    return inlined


def file_schema(model: type[BaseModel]) -> Schema:
    settings = settings_schema(model)

    def of(shape: Shape) -> Schema:
        if shape.children:
            properties = {child.name: of(child) for child in shape.children.values()}
            return {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
        if shape.setting is None:
            return {"description": "Not needed, and has no effect."}
        schema = settings
        for name in shape.setting:
            schema = schema["properties"][to_camel(name)]
        return schema

    schema = of(file_shape(model))
    schema["properties"]["version"] = {"enum": [VERSION]}
    return {"$schema": _DRAFT, "title": "gpu-node-agent config file", **schema}


def _inline(node: Any, definitions: Schema) -> Any:
    if isinstance(node, list):
        return [_inline(item, definitions) for item in node]
    if not isinstance(node, dict):
        return node
    node = definitions.get(node.get("$ref", "").rpartition("/")[2], {}) | node
    schema = {
        key: _inline(value, definitions)
        for key, value in node.items()
        if key not in ("$ref", "$defs", "title", "format", "properties", "required")
    }
    if "properties" in node:
        schema.pop("default", None)
        schema["properties"] = {to_camel(k): _inline(v, definitions) for k, v in node["properties"].items()}
    if "required" in node:
        schema["required"] = list(map(to_camel, node["required"]))
    if schema.get("type") == "array" and "properties" not in schema.get("items", {}):
        # One value, or several joined by commas, may stand for a list.
        item = schema["items"]
        single = (
            {"type": "string"} if "enum" not in item else {"type": "string", "pattern": _listed(item["enum"])}
        )
        described = {key: schema.pop(key) for key in ("description", "default") if key in schema}
        return described | {"anyOf": [schema, single]}
    return schema


def _listed(choices: list[str]) -> str:
    one = f"({'|'.join(choices)})"
    return f"^{one}(, *{one})*$"
