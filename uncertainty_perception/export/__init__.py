"""ONNX export, float16 conversion and int8 quantization."""
