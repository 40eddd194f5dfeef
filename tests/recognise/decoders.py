"""Decoder files with a cache, laid out as optimum writes them."""

import torch
from onnx import TensorProto, helper
from torch import nn

from tests.recognise.judging import exported

SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CONFIGS = {"gpt2": SMALL, "llama": SMALL | {"intermediate_size": 24, "tie_word_embeddings": False}}
PARTS = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def language_model(kind):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(kind, **CONFIGS[kind], bos_token_id=0, eos_token_id=0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


class Flat(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, *past):
        from transformers import DynamicCache

        cache = DynamicCache()
        for at in range(len(past) // 2):
            cache.update(past[2 * at], past[2 * at + 1], at)
        result = self.model(input_ids, attention_mask=attention_mask, position_ids=position_ids, cache=cache)
        return result.logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def decoder_file(model, with_past=True):
    past = {f"past_key_values.{part}": torch.randn(2, 2, 3, 8) for part in PARTS if with_past}
    inputs = {
        "input_ids": torch.randint(50, (2, 4)),
        "attention_mask": torch.ones(2, 7 if with_past else 4, dtype=torch.long),
        "position_ids": torch.arange(4).repeat(2, 1),
    }
    axes = {name: {0: "batch", 1: "total" if "mask" in name else "length"} for name in [*inputs, "logits"]}
    axes |= {name: {0: "batch", 2: "past"} for name in past}
    axes |= {f"present.{part}": {0: "batch", 2: "total"} for part in PARTS}
    names = {"input_names": [*inputs, *past], "output_names": ["logits", *(f"present.{p}" for p in PARTS)]}
    return exported(Flat(model), *inputs.values(), *past.values(), dynamic_axes=axes, **names)


def merged(first, later, share=True):
    """One file with an If on `use_cache_branch`. With `share`, it stores equal weights once."""
    stored, branches = {}, {}
    for side, graph in {"else_branch": first.graph, "then_branch": later.graph}.items():
        names = {}
        for item in graph.initializer if share else ():
            key = item.data_type, tuple(item.dims), item.raw_data
            if key not in stored:
                stored[key] = helper.make_tensor(
                    f"{item.name}_merged_{len(stored)}", item.data_type, item.dims, item.raw_data, raw=True
                )
            names[item.name] = stored[key].name
        names |= {item.name: f"{side}.{item.name}" for item in graph.output}
        branch = branches[side] = helper.make_graph(
            graph.node, side, [], graph.output, [] if share else graph.initializer
        )
        for item in branch.output:
            item.name = names[item.name]
        for field in (field for node in branch.node for field in (node.input, node.output)):
            field[:] = [names.get(name, name) for name in field]
    node = helper.make_node(
        "If", ["use_cache_branch"], [item.name for item in later.graph.output], **branches
    )
    inputs = [*later.graph.input, helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])]
    graph = helper.make_graph([node], "merged", inputs, later.graph.output, stored.values())
    return helper.make_model(graph, opset_imports=later.opset_import, ir_version=later.ir_version)
