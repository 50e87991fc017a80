"""The JSON Schemas of the files that users write, for editors."""

from typing import Any

from pydantic import BaseModel

from raybootstrap.model.inventory_file import InventoryFile

SCALAR = {"type": ["string", "number", "boolean"]}


def json_schema() -> dict[str, Any]:
    sources = [{"required": [key]} for key in ("hosts", "ec2", "hyperpod")]
    return {**for_editors(InventoryFile, "raybootstrap inventory"), "oneOf": sources}


def for_editors(model: type[BaseModel], title: str) -> dict[str, Any]:
    schema = _as_typed(model.model_json_schema())
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "title": title}


def _as_typed(node: Any) -> Any:
    """Loosens the schema's scalar types.

    We read every value as text, so an editor must allow `160` for a string and `"22"` for a number.
    """
    if isinstance(node, list):
        return [_as_typed(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _as_typed(value) for key, value in node.items() if key not in ("title", "default")}
    if node.get("type") == "string" and "enum" not in node:
        return node | SCALAR
    return node | {"type": ["integer", "string"], "pattern": "^[0-9]+$"} if node.get("type") == "integer" else node
