"""A Hugging Face model at toy size, from its config alone: no weights, and no remote code."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardcheck.protocol.errors import CannotCheck
from shardcheck.protocol.wording import first_line

_WORDS = 131
_AT_MOST = {
    0: "num_kv_shared_layers",
    1: "first_k_dense_replace n_group topk_group n_groups mamba_n_groups num_dense_layers "
    "num_nextn_predict_layers num_group num_expert_group n_shared_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers num_key_value_heads num_experts_per_tok max_window_layers moe_topk moe_k "
    "num_experts_per_token linear_num_key_heads index_n_heads num_blocks",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_local_experts num_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads rotary_dim qk_rope_head_dim qk_nope_head_dim",
    8: "head_dim d_kv d_head v_head_dim qk_head_dim kv_channels linear_key_head_dim "
    "linear_value_head_dim index_head_dim state_size mamba_d_state ssm_state_size",
    16: "kv_lora_rank q_lora_rank mamba_chunk_size chunk_size",
    32: "hidden_size n_embd d_model dim embedding_size emb_dim word_embed_proj_dim lru_width "
    "attention_hidden_size embedding_dim",
    48: "intermediate_size n_inner d_ff dff d_inner ffn_dim hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size",
    64: "n_positions n_ctx",
    _WORDS: "vocab_size decoder_vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
_LIMITS = {name: limit for limit, names in _AT_MOST.items() for name in names.split()}
# Some default configs leave these out.
_NEEDED = ("n_routed_experts", "n_shared_experts", "num_experts_per_tok")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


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
    if takes and not isinstance(config, takes):  # The language model of one that sees or hears.
        parts = (getattr(config, part, None) for part in config.sub_configs)
        config = next((part for part in parts if isinstance(part, takes)), config)
    if not (
        isinstance(found, type) and (isinstance(config, takes) or architecture == _usual(config))
    ):
        raise CannotCheck(
            f"transformers has no class {architecture} for a {config.model_type} config; "
            "name one with --architecture"
        )
    whole = json.loads(json.dumps(config.to_dict(), default=str))
    return _shrunk(whole) | {"architectures": [architecture]}


def _usual(config: Any) -> str:
    from transformers.models.auto import modeling_auto as auto

    for head in ("FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_MASKED_LM_", "FOR_CAUSAL_LM_", ""):
        if name := getattr(auto, f"MODEL_{head}MAPPING_NAMES").get(config.model_type):
            return name if isinstance(name, str) else name[0]
    return "model"


def _shrunk(config: dict[str, Any]) -> dict[str, Any]:
    small = {}
    depth = next((config[key] for key in _DEPTHS if type(config.get(key)) is int), None)
    for key, value in config.items():
        if key in ("dtype", "torch_dtype", "quantization_config", "auto_map"):
            continue
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            value = _shrunk(value)
        elif key in _LIMITS and type(value) is int:
            value = min(value, _LIMITS[key])
        elif value is None and key in _NEEDED:
            value = _LIMITS[key]
        elif isinstance(value, list) and len(value) == depth and len(value) > 2:
            # One entry for each layer. Keep two kinds, where there are.
            value = [value[0], next((kind for kind in value if kind != value[0]), value[0])]
        elif key.endswith("_token_id") and value is not None:
            value = min(value if isinstance(value, int) else value[0], 2)
        small[key] = value
    _keep_consistent(config, small)
    starts = ["decoder_start_token_id"] if small.get("is_encoder_decoder") else []
    for key in ("pad_token_id", *starts):
        if small.get(key) is None and "vocab_size" in small:
            small[key] = 0
    return small | {"use_cache": False}


def _keep_consistent(config: dict[str, Any], small: dict[str, Any]) -> None:
    """Sizes that follow from others."""
    heads = small.get("num_attention_heads")
    if heads and config.get("num_key_value_heads") == config["num_attention_heads"]:
        small["num_key_value_heads"] = heads
    if heads and small.get("num_key_value_heads", heads) is None:
        small["num_key_value_heads"] = heads
    if heads and "hidden_size" in small and small.get("head_dim", 0) is None:
        small["head_dim"] = small["hidden_size"] // heads
    if "mamba_expand" in small or "expand" in small:  # State-space heads fill the expanded width.
        inner = int(small.get("mamba_expand") or small["expand"]) * small.get("hidden_size", 0)
        for count, width in (("mamba_n_heads", "mamba_d_head"), ("num_heads", "head_dim")):
            if count in small and width in small:
                small[count], small[width] = 4, inner // 4
        small |= {"mamba_d_ssm": inner} if small.get("mamba_d_ssm") else {}
    if overrides := small.get("per_layer_config"):
        small["per_layer_config"] = {i: own for i, own in overrides.items() if int(i) < 2}
    if "qk_rope_head_dim" in small and config.get("head_dim") == config["qk_rope_head_dim"]:
        small["head_dim"] = small["qk_rope_head_dim"]
    if type(side := small.get("image_size")) is type(patch := small.get("patch_size", 16)) is int:
        small["image_size"] = min(side, 2 * patch)
    for key in ("out_features", "out_indices", "stage_names", "_out_features", "_out_indices"):
        small.pop(key, None)  # They name layers, and by default the last.
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := small.get(key), dict) and heads and "hidden_size" in small:
            width = small.get("head_dim") or small["hidden_size"] // heads
            share = rope.get("partial_rotary_factor") or small.get("partial_rotary_factor") or 1
            lists = {"short_factor", "long_factor"} & rope.keys()  # One entry for each frequency.
            small[key] = rope | {name: rope[name][: int(width * share) // 2] for name in lists}


def factory(config: dict[str, Any]) -> Callable[[], nn.Module]:
    model = getattr(_transformers(), config["architectures"][0])
    # Some model types have a config of their own, and borrow the class of another.
    kind = model.config_class
    with suppress(KeyError):  # The mapping is lazy, and its `get` finds nothing.
        kind = _transformers().CONFIG_MAPPING[config["model_type"]]
    return lambda: model(kind.from_dict(json.loads(json.dumps(config)))).train()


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
