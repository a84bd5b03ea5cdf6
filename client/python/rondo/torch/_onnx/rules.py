"""The operators that have a rule. A capture takes any other apart."""

from rondo.torch._onnx import layers, layout, pointwise, recurrent

RULES = pointwise.RULES | layout.RULES | layers.RULES | recurrent.RULES
