"""A Hugging Face model at toy size, from its config alone: no weights, and no remote code."""

import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.check.guessing import CannotCheck
from shardcheck.protocol.wording import first_line

_WORDS = 131
_AT_MOST = {
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_key_value_heads num_experts_per_tok max_window_layers",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts",
    1: "first_k_dense_replace n_group topk_group",
    8: "head_dim d_kv",
    32: "hidden_size n_embd d_model dim embedding_size image_size",
    48: "intermediate_size n_inner d_ff ffn_dim hidden_dim encoder_ffn_dim decoder_ffn_dim "
    "moe_intermediate_size shared_expert_intermediate_size",
    64: "n_positions n_ctx",
    _WORDS: "vocab_size",
}
_LIMITS = {name: limit for limit, names in _AT_MOST.items() for name in names.split()}


def _transformers() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise CannotCheck(
            "a name without a colon is taken for a Hugging Face model, and that needs the extra "
            "`transformers`: pip install transformers. For your own model, give module:factory."
        ) from None
    return transformers


def small_config(name: str, architecture: str | None) -> dict[str, Any]:
    """`name` is a model on the hub, a folder, a config file, or a model type such as `llama`."""
    transformers = _transformers()
    try:
        if name in transformers.CONFIG_MAPPING and not Path(name).exists():
            config = transformers.AutoConfig.for_model(name)
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        raise CannotCheck(
            f"no config could be read for {name}: {first_line(str(error))}\n"
            "Give a model's name, folder or config.json, a model type, or module:factory. "
            "Models that need remote code are not run."
        ) from None
    architecture = architecture or next(iter(config.architectures or ()), None) or _usual(config)
    found = getattr(transformers, architecture, None)
    takes = getattr(found, "config_class", None) or ()
    if not (isinstance(found, type) and isinstance(config, takes)):
        raise CannotCheck(
            f"transformers has no class {architecture} for a {config.model_type} config; "
            "name one with --architecture"
        )
    whole = json.loads(config.to_json_string(use_diff=False))
    return _shrunk(whole) | {"architectures": [architecture]}


def _usual(config: Any) -> str:
    from transformers.models.auto import modeling_auto as auto

    for head in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""):
        if name := getattr(auto, f"MODEL_{head}MAPPING_NAMES").get(config.model_type):
            return name if isinstance(name, str) else name[0]
    return "model"


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    small = {}
    for key, value in config.items():
        if key in ("dtype", "torch_dtype", "quantization_config", "auto_map"):
            continue
        if isinstance(value, dict) and key.endswith("_config"):
            value = _shrunk(value)
        elif key in _LIMITS and type(value) is int:
            value = min(value, _LIMITS[key])
        elif key.endswith("layer_types") and value:
            value = value[:1] + value[-1:] if len(value) > 2 else value
        elif key.endswith("_token_id") and value is not None:
            value = min(value if isinstance(value, int) else value[0], 2)
        small[key] = value
    starts = ["decoder_start_token_id"] if small.get("is_encoder_decoder") else []
    for key in ("pad_token_id", *starts):
        if small.get(key) is None and "vocab_size" in small:
            small[key] = 0
    return small | {"use_cache": False}


def factory(config: dict[str, Any]) -> Callable[[], nn.Module]:
    model = getattr(_transformers(), config["architectures"][0])
    return lambda: model(model.config_class.from_dict(json.loads(json.dumps(config)))).train()


def is_pretrained_model(model: nn.Module) -> bool:
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def batch_for(model: Any) -> Callable[[int], dict[str, torch.Tensor]]:
    config, name = model.config, type(model).__name__
    accepts = inspect.signature(model.forward).parameters
    if model.main_input_name not in ("input_ids", "pixel_values"):
        raise CannotCheck(f"no {model.main_input_name} can be made up for {name}; write a factory")

    def batch(rank: int) -> dict[str, torch.Tensor]:
        if model.main_input_name == "pixel_values":
            side = getattr(config, "image_size", 32)
            return {"pixel_values": torch.randn(2, config.num_channels, side, side)}
        tokens = torch.randint(3, config.get_text_config().vocab_size, (2, 8))
        made = {"input_ids": tokens}
        if name.endswith("ForSequenceClassification"):
            if config.is_encoder_decoder:
                tokens[:, -1] = config.eos_token_id
            return made | (
                {"labels": torch.randint(config.num_labels, (2,))} if config.num_labels > 1 else {}
            )
        if "labels" in accepts and name.endswith(("LM", "LMHeadModel", "ConditionalGeneration")):
            return made | {"labels": tokens.flip(1)}
        return made | ({"decoder_input_ids": tokens.flip(1)} if config.is_encoder_decoder else {})

    return batch
