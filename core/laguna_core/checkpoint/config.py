"""Turns config.json into a shape, and refuses whatever the engine would not compute. Imports no torch."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from laguna_core.checkpoint.fields import Fields, read_json
from laguna_core.checkpoint.quantisation import Quantisation
from laguna_core.checkpoint.shapes import DrafterShape, Experts, LayerShape, ModelShape, Rope, Yarn
from laguna_core.checkpoint.tensors import plain_tensors
from laguna_core.errors import ModelError
from laguna_kernels.formats import format_of

FULL, SLIDING = "full_attention", "sliding_attention"
_MAX_LAYERS, _MAX_EXPERTS = 1024, 4096
# transformers' defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "laguna": {
        "vocab_size": 100352,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 40,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
    },
    "llama": {
        "vocab_size": 32000,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    },
}
_LAGUNA_ROPES = {FULL: (500_000.0, 0.5), SLIDING: (10_000.0, 1.0)}


def read_model(folder: Path) -> ModelShape:
    return parse_model(_read_config(folder))


def parse_model(config: dict[str, Any]) -> ModelShape:
    if "dflash_config" in config:
        raise ModelError("config.json has dflash_config: this is a drafter. Pass it as --drafter, not as --model.")
    return _model(config)


def read_drafter(folder: Path, target: ModelShape) -> DrafterShape:
    config = _read_config(folder)
    if not config.get("dflash_config"):
        raise ModelError(f"{folder} is not a DFlash drafter: its config.json has no dflash_config. Check --drafter.")
    fields = Fields(config)
    dflash = fields.child("dflash_config")
    fields.require("model_type", ("laguna",), "drafters built from other blocks than Laguna's")
    fields.require("quantization_config", ({},), "quantised drafters")
    fields.require("num_experts", (0,), "drafters with experts")
    if dflash.get("causal") is not True:
        dflash.unsupported("causal", "drafters that are not causal inside a block")
    body = _model({**config, "num_experts": 0, "tie_word_embeddings": False})
    if any(layer.window is None for layer in body.layers):
        fields.unsupported("layer_types", "drafters with full-attention layers")
    taps = tuple(dflash.items("target_layer_ids", int))
    if not taps or taps[0] < 0 or list(taps) != sorted(set(taps)):
        dflash.invalid("target_layer_ids", "layer numbers in rising order")
    layers = len(target.layers)
    for key, ours, theirs in (
        ("hidden_size", body.hidden, target.hidden),
        ("vocab_size", body.vocab, target.vocab),
        ("draft_vocab_size", fields.whole("draft_vocab_size", body.vocab), target.vocab),
        ("dflash_config.num_target_layers", dflash.whole("num_target_layers", layers), layers),
        ("the layer count that dflash_config.target_layer_ids needs", max(taps[-1] + 1, layers), layers),
    ):
        if ours != theirs:
            raise ModelError(
                f"The drafter in {folder} does not fit the target: {key} is {ours:,} and the target has {theirs:,}. "
                "Use the drafter made for this model, or --drafter ngram."
            )
    mask_token = dflash.whole("mask_token_id", low=0, high=target.vocab - 1)
    return DrafterShape(body, taps, dflash.whole("block_size", low=2), mask_token)


def refuse_gguf(source: str) -> ModelError:
    return ModelError(f"{source} holds GGUF weights, which laguna does not support. Use the INT4 or BF16 release.")


def _read_config(folder: Path) -> dict[str, Any]:
    if any(folder.glob("*.gguf")) and not any(folder.glob("*.safetensors")):
        raise refuse_gguf(str(folder))
    if not (folder / "config.json").exists():
        raise ModelError(f"{folder} has no config.json. Give the folder that holds it and the safetensors files.")
    return read_json(folder / "config.json")


def _model(config: dict[str, Any]) -> ModelShape:
    kind = config.get("model_type")
    if kind not in tuple(_DEFAULTS):
        Fields(config).unsupported("model_type", 'models other than "laguna" and "llama"')
    fields = Fields({**_DEFAULTS[str(kind)], **{key: value for key, value in config.items() if value is not None}})
    fields.require("hidden_act", ("silu", "swish"), "activations other than SiLU")
    for key in ("attention_bias", "mlp_bias", "qkv_bias"):
        fields.require(key, (False,), "biases in linear layers")
    fields.require("rope_interleaved", (False,), "interleaved RoPE")
    quantisation = Quantisation(fields)
    hidden, heads = fields.whole("hidden_size"), fields.whole("num_attention_heads")
    kv_heads, head_dim = fields.whole("num_key_value_heads", heads), fields.whole("head_dim", hidden // heads)
    count = fields.whole("num_hidden_layers", high=_MAX_LAYERS)
    if kind == "laguna":
        layers = _laguna_layers(fields, count, head_dim, quantisation)
    else:
        rope = _rope(fields, _rope_fields(fields), head_dim, 10_000.0)
        if rope.dims != head_dim:
            fields.unsupported("partial_rotary_factor", "partial RoPE in a Llama")
        layers = (LayerShape(heads, None, rope, fields.whole("intermediate_size")),) * count
    if any(layer.heads % kv_heads for layer in layers):
        fields.invalid("num_key_value_heads", "a divisor of every layer's number of query heads")
    shape = ModelShape(
        vocab=fields.whole("vocab_size"),
        hidden=hidden,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=layers,
        norm_eps=fields.number("rms_norm_eps", 1e-6),
        max_positions=fields.whole("max_position_embeddings"),
        gated=kind == "laguna",
        tied=fields.flag("tie_word_embeddings", False),
    )
    for name in plain_tensors(shape):
        if name.endswith(("_proj.weight", "lm_head.weight")):
            quantisation.require_plain(name.removesuffix(".weight"))
    return shape


def _laguna_layers(fields: Fields, count: int, head_dim: int, quantisation: Quantisation) -> tuple[LayerShape, ...]:
    fields.require("gating", (True, "per-head", "per_head"), "output gates other than one per head")
    if set(fields.items("gating_types", str, [])) - {"per_head", "per-head"}:
        fields.unsupported("gating_types", "output gates other than one per head")
    fields.require("swa_attention_sink_enabled", (False,), "attention sinks")
    kinds = fields.items("layer_types", str, [FULL] * count, count)
    if set(kinds) - {FULL, SLIDING}:
        fields.unsupported("layer_types", f"layers other than {FULL} and {SLIDING}")
    heads = fields.items("num_attention_heads_per_layer", int, [fields.whole("num_attention_heads")] * count, count)
    if min(heads) < 1:
        fields.invalid("num_attention_heads_per_layer", "a list of positive numbers")
    ropes = {kind: _laguna_rope(fields, kind, head_dim) for kind in sorted(set(kinds))}
    layers = []
    for index, (kind, sparse) in enumerate(zip(kinds, _sparse_layers(fields, count), strict=True)):
        window = fields.whole("sliding_window", 512) if kind == SLIDING else None
        layer = LayerShape(heads[index], window, ropes[kind], fields.whole("intermediate_size"))
        if sparse:
            layer = replace(layer, mlp_width=0, experts=_experts(fields, index, quantisation))
        layers.append(layer)
    return tuple(layers)


def _sparse_layers(fields: Fields, count: int) -> list[bool]:
    if fields.get("num_experts") == 0:
        return [False] * count
    dense, step = fields.items("mlp_only_layers", int, [0]), fields.whole("decoder_sparse_step", 1)
    default = ["dense" if index in dense or (index + 1) % step else "sparse" for index in range(count)]
    kinds = fields.items("mlp_layer_types", str, default, count)
    if set(kinds) - {"dense", "sparse"}:
        fields.unsupported("mlp_layer_types", "MLPs other than dense and sparse")
    return [kind == "sparse" for kind in kinds]


def _experts(fields: Fields, layer: int, quantisation: Quantisation) -> Experts:
    fields.require("moe_router_logit_softcapping", (0,), "a soft cap on router logits")
    fields.require("moe_apply_router_weight_on_input", (False,), "router weights applied to the experts' input")
    fields.require("norm_topk_prob", (True,), "router weights that are not normalised")
    count, width = fields.whole("num_experts", 256, high=_MAX_EXPERTS), fields.whole("moe_intermediate_size", 512)
    bits, group = quantisation.of(f"model.layers.{layer}.mlp.experts.0.gate_proj")
    for key, inputs in (("hidden_size", fields.whole("hidden_size")), ("moe_intermediate_size", width)):
        if group and inputs % group:
            fields.invalid(key, f"a multiple of the quantisation group, {group}")
    return Experts(
        count=count,
        per_token=fields.whole("num_experts_per_tok", 8, high=count),
        width=width,
        shared_width=fields.whole("shared_expert_intermediate_size", 512),
        scale=fields.number("moe_routed_scaling_factor", 1.0),
        format=format_of(bits, group),
    )


def _rope_fields(fields: Fields) -> Fields:
    return fields.child("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")


def _laguna_rope(fields: Fields, kind: str, head_dim: int) -> Rope:
    rope = _rope_fields(fields)
    theta, fraction = _LAGUNA_ROPES[kind]
    if FULL in rope.values or SLIDING in rope.values:
        if rope.get(kind) is None:
            rope.invalid(kind, "an object, since some layers are of that type")
        return _rope(fields, rope.child(kind), head_dim, theta)
    if kind == SLIDING and fields.get("swa_rope_parameters"):
        return _rope(Fields({}), fields.child("swa_rope_parameters"), head_dim, theta)
    if not rope.values and fields.get("rope_theta") is None:
        return _rope(fields, Fields({"partial_rotary_factor": fraction}), head_dim, theta)
    return _rope(fields, rope, head_dim, theta)


def _rope(fields: Fields, rope: Fields, head_dim: int, theta: float) -> Rope:
    """Older files keep `rope_theta` and `partial_rotary_factor` at the top level, and say `type` for `rope_type`."""
    type_key = "rope_type" if rope.get("rope_type") else "type"
    rope.require(type_key, ("default", "yarn"), "RoPE types other than default and yarn")
    holder = rope if rope.get("partial_rotary_factor") is not None else fields
    dims = int(head_dim * holder.number("partial_rotary_factor", 1.0))
    if dims % 2 or not 0 < dims <= head_dim:
        holder.invalid("partial_rotary_factor", f"a fraction that leaves an even part of head_dim, {head_dim}")
    theta = rope.number("rope_theta", fields.number("rope_theta", theta))
    return Rope(theta, dims, _yarn(fields, rope) if rope.get(type_key) == "yarn" else None)


def _yarn(fields: Fields, rope: Fields) -> Yarn:
    positions = fields.whole("max_position_embeddings", 131072)
    original = rope.whole("original_max_position_embeddings", positions)
    factor = rope.number("factor", positions / original)

    def magnitude(weight: float) -> float:
        return 0.1 * weight * math.log(factor) + 1.0 if factor > 1 else 1.0

    attention = magnitude(1.0)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        attention = magnitude(rope.number("mscale")) / magnitude(rope.number("mscale_all_dim"))
    return Yarn(
        factor=factor,
        original_positions=original,
        beta_fast=rope.number("beta_fast", 32.0),
        beta_slow=rope.number("beta_slow", 1.0),
        attention_factor=rope.number("attention_factor", attention),
        truncate=rope.flag("truncate", True),
    )
