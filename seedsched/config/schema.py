"""The JSON Schema of a config file, made from the models that validate it."""

from __future__ import annotations

import json

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaValue, models_json_schema

from seedsched.config.config import TrainConfig
from seedsched.core import registry
from seedsched.core.config import Curriculum
from seedsched.core.games import GAMES, MODES

FILE_NAME = "seedsched.schema.json"

_STANDARD_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
}


def schema() -> JsonSchemaValue:
    custom = registry.custom_strategies()
    option_models = {
        name: cls.Options for name, cls in registry.strategies().items() if name not in custom
    }
    models: list[type[BaseModel]] = [Curriculum, TrainConfig, *option_models.values()]
    references, top = models_json_schema([(model, "validation") for model in models])
    definitions = top["$defs"]

    # Each strategy's options move from the definitions into `StrategyConfig`.
    option_schemas = {}
    for model in dict.fromkeys(option_models.values()):  # strategies may share a model
        definition_name = references[model, "validation"]["$ref"].rpartition("/")[2]
        option_schemas[model] = definitions.pop(definition_name)
    definitions["StrategyConfig"] = _strategy_schema(
        {name: option_schemas[model] for name, model in option_models.items()}
    )
    _add_written_forms(definitions["Pool"]["properties"])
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


def _strategy_schema(options_by_name: dict[str, JsonSchemaValue]) -> JsonSchemaValue:
    """Allow a bare name, a built-in strategy with its options, or a user's own strategy."""
    names = sorted(options_by_name)
    variants: list[JsonSchemaValue] = [{"type": "string", "examples": names}]
    for name in names:
        options = options_by_name[name]
        properties = {"name": {"const": name}, **options["properties"]}
        required = ["name", *options.get("required", ())]
        variants.append(options | {"title": name, "properties": properties, "required": required})
    custom_name = {"type": "string", "not": {"enum": names}}
    variants.append(
        {
            "title": "your own",
            "type": "object",
            "properties": {"name": custom_name},
            "required": ["name"],
        }
    )
    return {"anyOf": variants}


def _add_written_forms(pool: JsonSchemaValue) -> None:
    """Add the game names, and the files and ranges that are expanded before a pool is validated."""
    pool["env_name"]["examples"] = list(GAMES)
    pool["distribution_mode"]["anyOf"][0] = {"enum": list(MODES)}
    pool["seeds"]["anyOf"] = [
        {"type": "string"},
        {"type": "array", "items": {"type": ["integer", "string"]}},
    ]
    pool["file"] = {"type": "string", "description": "A level list, relative to this file."}
    pool["column"] = {
        "type": "string",
        "description": "The file's column of levels or task names, or the name of a JSON list.",
    }
    for key in ("tasks", "held_out_tasks"):
        pool[key]["anyOf"][0] = {"type": "array", "items": {"type": ["object", "string"]}}
        pool[f"{key}_file"] = {"type": "string", "description": "A table with a column `name`."}
    pool["features"]["anyOf"] += [{"type": "string"}, {"type": "array", "items": {"type": "array"}}]
    pool["columns"]["anyOf"].append({"type": "array", "items": {"type": "string"}})


def _standard_bounds(node: object) -> object:
    """Rename the bounds that pydantic writes under its own names when a validator runs first."""
    if isinstance(node, dict):
        return {
            _STANDARD_BOUNDS.get(key, key): _standard_bounds(value) for key, value in node.items()
        }
    if isinstance(node, list):
        return [_standard_bounds(item) for item in node]
    return node


def schema_text() -> str:
    return json.dumps(_standard_bounds(schema()), indent=1) + "\n"
