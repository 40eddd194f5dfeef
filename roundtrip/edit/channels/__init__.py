"""Which axes of a model have to keep the same channels, and changing them all together."""

from roundtrip.edit.channels import attention_rules, layer_rules, shape_rules, tensor_rules
from roundtrip.edit.channels.change import Change

__all__ = ["Change", "attention_rules", "layer_rules", "shape_rules", "tensor_rules"]
