"""Which axes an operator treats element by element."""

from rondo.torch._capture.graph import Node

POINTWISE = {
    *("add", "sub", "rsub", "mul", "div", "pow", "remainder", "fmod", "floor_divide", "neg", "abs"),
    *(
        "exp",
        "expm1",
        "log",
        "log1p",
        "sqrt",
        "rsqrt",
        "reciprocal",
        "sign",
        "floor",
        "ceil",
        "erf",
    ),
    *("sin", "cos", "tanh", "sigmoid", "relu", "gelu", "silu", "elu", "leaky_relu", "softplus"),
    *("mish", "hardtanh", "hardsigmoid", "hardswish", "clamp", "maximum", "minimum", "where"),
    *(
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "logical_not",
        "logical_and",
        "logical_or",
        "masked_fill",
    ),
    *("bitwise_not", "bitwise_and", "bitwise_or", "to", "detach", "dropout"),
}
_ALONG_DIM = {
    *("softmax", "log_softmax", "sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin"),
    *("cat", "slice", "select", "cumsum", "logsumexp", "any", "all"),
}


def touched_axes(node: Node) -> set[int] | None:
    """The axes of x along which it mixes or moves elements. None is for any."""
    if node.op in POINTWISE or node.op == "embedding":
        return set()
    x = node.args.get("x")
    rank = getattr(x[0] if isinstance(x, list) else x, "rank", 0)
    if node.op == "linear" or (node.op == "matmul" and node.args["other"].rank == 2):
        return {rank - 1}
    if node.op == "layer_norm":
        return set(range(rank - node.args["count"], rank))
    if node.op in _ALONG_DIM and rank and node.args.get("dim") not in (None, []):
        dims = node.args["dim"]
        return {dim % rank for dim in (dims if isinstance(dims, list) else [dims])}
    return None
