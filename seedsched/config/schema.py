"""The JSON Schema of a config file, made from the models that validate it."""

from __future__ import annotations

import json
from typing import Any

from pydantic.json_schema import models_json_schema

from seedsched.config.config import TrainConfig
from seedsched.core import registry
from seedsched.core.config import Curriculum
from seedsched.core.games import GAMES, MODES

FILE_NAME = "seedsched.schema.json"


def schema() -> dict[str, Any]:
    built_in = {
        k: v for k, v in registry.strategies().items() if k not in registry.custom_strategies()
    }
    models: list[Any] = [Curriculum, TrainConfig, *(cls.Options for cls in built_in.values())]
    references, top = models_json_schema([(model, "validation") for model in models])
    definitions = top["$defs"]
    by_model = {
        model: definitions.pop(references[model, "validation"]["$ref"].rpartition("/")[2])
        for model in dict.fromkeys(models[2:])
    }

    variants: list[dict[str, Any]] = [{"type": "string", "examples": sorted(built_in)}]
    for name, cls in sorted(built_in.items()):
        options = by_model[cls.Options]
        properties = {"name": {"const": name}, **options["properties"]}
        required = ["name", *options.get("required", ())]
        variants.append(options | {"title": name, "properties": properties, "required": required})
    own = {"type": "string", "not": {"enum": sorted(built_in)}}
    variants.append(
        {"title": "your own", "type": "object", "properties": {"name": own}, "required": ["name"]}
    )
    definitions["StrategyConfig"] = {"anyOf": variants}

    pool = definitions["Pool"]["properties"]
    pool["env_name"]["examples"] = list(GAMES)
    pool["distribution_mode"]["anyOf"][0] = {"enum": list(MODES)}
    pool["seeds"]["anyOf"] = [
        {"type": "string"},
        {"type": "array", "items": {"type": ["integer", "string"]}},
    ]
    pool["file"] = {"type": "string", "description": "A level list, relative to this file."}
    pool["column"] = {
        "type": "string",
        "description": "The file's column of levels or of tasks' names, or its JSON list.",
    }
    for key in ("tasks", "held_out_tasks"):
        pool[key]["anyOf"][0] = {"type": "array", "items": {"type": ["object", "string"]}}
        pool[f"{key}_file"] = {"type": "string", "description": "A table with a column `name`."}
    pool["features"]["anyOf"] += [{"type": "string"}, {"type": "array", "items": {"type": "array"}}]
    pool["columns"]["anyOf"].append({"type": "array", "items": {"type": "string"}})
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "seedsched config",
        "type": "object",
        "properties": {
            "curriculum": references[Curriculum, "validation"],
            "train": references[TrainConfig, "validation"],
        },
        "required": ["curriculum"],
        "additionalProperties": False,
        "$defs": definitions,
    }


def _standard_bounds(node: Any) -> Any:
    """Rename the bounds that pydantic writes under its own names when a validator runs first."""
    names = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
    if isinstance(node, dict):
        return {names.get(key, key): _standard_bounds(value) for key, value in node.items()}
    return [_standard_bounds(item) for item in node] if isinstance(node, list) else node


def schema_text() -> str:
    return json.dumps(_standard_bounds(schema()), indent=1) + "\n"
