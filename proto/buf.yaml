version: v2
lint:
  use: [STANDARD]
  # Others' protocols keep their own names.
  ignore: [grpc, inference, onnx, triton]
breaking:
  use: [FILE]
  ignore: [onnx, triton] # No client sees them.
