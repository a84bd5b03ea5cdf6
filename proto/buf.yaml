version: v2
lint:
  use: [STANDARD]
  # Others' protocols keep their own names.
  ignore: [grpc, inference, onnx, opentelemetry, triton]
breaking:
  use: [FILE]
  ignore: [onnx, opentelemetry, triton] # No client sees them.
