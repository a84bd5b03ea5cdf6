"""From captured graphs to an ONNX file, by a rule for each operator."""
