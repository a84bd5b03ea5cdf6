"""Work that no machine gets through, so that it runs until a test cancels it."""

from contextlib import contextmanager

import grpc
import numpy as np
from harness import wait_until
from onnx import TensorProto, helper
from onnx_files import save_graph

FOR_EVER = {"x": np.ones(8000, "f")}  # Far more would go to the fallback.


def save_endless_graph(folder, *, state=False):
    """Its one step is two loops within each other, each with a pass for each value of x."""

    def loop(name, first, last, inner):
        def declare(port, kind, shape):
            return helper.make_tensor_value_info(f"{name}.{port}", kind, shape)

        on, still = (declare(port, TensorProto.BOOL, []) for port in ("on", "still"))
        before, after = (declare(port, TensorProto.FLOAT, ["n"]) for port in ("before", "after"))
        nodes = [helper.make_node("Identity", [on.name], [still.name]), inner]
        inputs = [declare("turn", TensorProto.INT64, []), on, before]
        body = helper.make_graph(nodes, name, inputs, [still, after])
        return helper.make_node("Loop", ["size", "", first], [last], body=body)

    step = helper.make_node("Tanh", ["inner.before"], ["inner.after"])
    outer = loop("outer", "x", "y", loop("inner", "outer.before", "outer.after", step))
    nodes = [helper.make_node("Size", ["x"], ["size"]), outer]
    ports, config = [{"x": ["n"]}, {"y": ["n"]}], None
    if state:
        nodes.append(helper.make_node("Neg", ["s"], ["t"]))
        ports[0]["s"] = ports[1]["t"] = [1]
        config = {"state": [{"input": "s", "output": "t"}]}
    save_graph(folder, "endless", nodes, *ports, config=config)


@contextmanager
def sequence_in_use(server):
    """Meanwhile a server that stops waits for its sequences, however long they pause."""
    from tritonclient.grpc import service_pb2, service_pb2_grpc  # A GPU's host may lack it.

    x = FOR_EVER["x"]
    request = service_pb2.ModelInferRequest(
        model_name="endless",
        parameters={"sequence_id": {"string_param": "a"}, "sequence_start": {"bool_param": True}},
        inputs=[{"name": "x", "datatype": "FP32", "shape": x.shape}],
        raw_input_contents=[x.tobytes()],
    )
    with grpc.insecure_channel(server.address) as channel:
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(request)
        wait_until(lambda: call.done() or server.metric("rondo_batch_size_count", model="endless"))
        yield
        assert not call.done(), call.exception()
