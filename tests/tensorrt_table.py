"""The types that TensorRT 10.15 publishes for each ONNX operator that our fixed exports might use."""

import onnx

_FLOATS = {"FLOAT", "FLOAT16"}
_NUMBERS = _FLOATS | {"INT32", "INT64"}
_GROUPS = [
    (_FLOATS, "Clip Conv Erf Exp Gemm InstanceNormalization LayerNormalization MatMul MaxPool NonMaxSuppression"),
    (_FLOATS, "AveragePool QuantizeLinear Reciprocal Resize Sigmoid Softmax Sqrt"),
    (_NUMBERS, "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Pad Pow Range Relu Sub"),
    (_NUMBERS, "ReduceMax ReduceMean ReduceMin ReduceSum ScatterElements ScatterND TopK"),
    (_NUMBERS | {"BOOL"}, "Concat Expand Gather GatherElements GatherND Identity Reshape Shape Slice Split Squeeze"),
    (_NUMBERS | {"BOOL"}, "ConstantOfShape Tile Transpose Unsqueeze Where"),
    (_NUMBERS | {"BOOL", "UINT8"}, "Cast"),
    ({"BOOL"}, "And Not Or Xor"),
    ({"INT8"}, "DequantizeLinear"),
]
TYPES = {operator: types for types, operators in _GROUPS for operator in operators.split()}


def violations(model):
    """What TensorRT's table rules out, as text."""
    graph, found = onnx.shape_inference.infer_shapes(model, data_prop=True).graph, []
    constants = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    kinds = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info, *graph.output)}
    kinds |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in graph.node:
        kind = onnx.TensorProto.DataType.Name(kinds[node.input[node.op_type == "Where"]])
        rules = {
            "the type": kind in TYPES.get(node.op_type, ()),
            "bytes inside the graph": kind != "UINT8" or node.input[0] == "image",
            "its K": node.op_type != "TopK" or constants.get(node.input[1], 3840) < 3840,
            "its zero point": not node.op_type.endswith("uantizeLinear") or not constants[node.input[2]].any(),
            "its axes": not node.op_type.startswith("Reduce") or set(node.input[1:]) <= constants.keys(),
            "its reduction": not any(each.name == "reduction" and each.s != b"none" for each in node.attribute),
        }
        found += [f"{node.op_type} on {kind}: {rule}" for rule, holds in rules.items() if not holds]
    return found
