"""Describes a shape as the config.json that `config.py` reads back. Imports no torch."""

from typing import Any

from laguna_core.checkpoint.schema import FULL, SLIDING
from laguna_core.checkpoint.shapes import DrafterShape, LayerShape, ModelShape, Rope
from laguna_kernels.formats import Integer


def model_config(shape: ModelShape) -> dict[str, Any]:
    config = _common(shape) | {"bos_token_id": 2, "eos_token_id": [2, 24], "pad_token_id": 9}
    if not shape.gated:
        rope = _rope(shape.layers[0].rope, shape.head_dim)
        return config | {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rope_parameters": rope}
    config |= _laguna(shape) | {"architectures": ["LagunaForCausalLM"]}
    config["mlp_layer_types"] = ["sparse" if layer.experts else "dense" for layer in shape.layers]
    if experts := next((layer.experts for layer in shape.layers if layer.experts), None):
        config |= {
            "num_experts": experts.count,
            "num_experts_per_tok": experts.per_token,
            "moe_intermediate_size": experts.width,
            "shared_expert_intermediate_size": experts.shared_width,
            "moe_routed_scaling_factor": experts.scale,
            "norm_topk_prob": True,
        }
    if quantisation := _quantisation(shape):
        config["quantization_config"] = quantisation
    return config


def drafter_config(shape: DrafterShape, target: ModelShape) -> dict[str, Any]:
    return {
        **_common(shape.body),
        **_laguna(shape.body),
        "architectures": ["DFlashLagunaForCausalLM"],
        "num_experts": 0,
        "draft_vocab_size": shape.body.vocab,
        "dflash_config": {
            "block_size": shape.block,
            "mask_token_id": shape.mask_token,
            "num_target_layers": len(target.layers),
            "target_layer_ids": list(shape.taps),
            "causal": True,
        },
    }


def _common(shape: ModelShape) -> dict[str, Any]:
    return {
        "vocab_size": shape.vocab,
        "hidden_size": shape.hidden,
        "intermediate_size": max(layer.mlp_width for layer in shape.layers) or 4 * shape.hidden,
        "num_hidden_layers": len(shape.layers),
        "num_attention_heads": shape.layers[0].heads,
        "num_key_value_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "max_position_embeddings": shape.max_positions,
        "rms_norm_eps": shape.norm_eps,
        "tie_word_embeddings": shape.tied,
        "torch_dtype": "bfloat16",
    }


def _kind(layer: LayerShape) -> str:
    return FULL if layer.window is None else SLIDING


def _laguna(shape: ModelShape) -> dict[str, Any]:
    return {
        "model_type": "laguna",
        "gating": "per-head",
        "sliding_window": next((layer.window for layer in shape.layers if layer.window), 512),
        "rope_parameters": {_kind(layer): _rope(layer.rope, shape.head_dim) for layer in shape.layers},
        "layer_types": [_kind(layer) for layer in shape.layers],
        "num_attention_heads_per_layer": [layer.heads for layer in shape.layers],
    }


def _rope(rope: Rope, head_dim: int) -> dict[str, Any]:
    plain = {"rope_type": "default", "rope_theta": rope.theta, "partial_rotary_factor": rope.dims / head_dim}
    if rope.yarn is None:
        return plain
    return plain | {
        "rope_type": "yarn",
        "factor": rope.yarn.factor,
        "original_max_position_embeddings": rope.yarn.original_positions,
        "beta_fast": rope.yarn.beta_fast,
        "beta_slow": rope.yarn.beta_slow,
        "attention_factor": rope.yarn.attention_factor,
        "truncate": rope.yarn.truncate,
    }


def _quantisation(shape: ModelShape) -> dict[str, Any] | None:
    layers: dict[tuple[int, int], list[str]] = {}
    for index, layer in enumerate(shape.layers):
        if layer.experts and isinstance(format := layer.experts.format, Integer):
            layers.setdefault((format.bits, format.group), []).append(str(index))
    groups = {
        f"group_{number}": {
            "format": "pack-quantized",
            "targets": [rf"re:.*layers\.({'|'.join(indices)})\.mlp\.experts\.\d+\.(gate_proj|up_proj|down_proj)$"],
            "weights": {"num_bits": bits, "group_size": group, "strategy": "group", "symmetric": True, "type": "int"},
        }
        for number, ((bits, group), indices) in enumerate(layers.items())
    }
    if not groups:
        return None
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": ["lm_head"],
    }
