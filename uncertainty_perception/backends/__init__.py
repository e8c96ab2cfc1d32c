"""Inference backends: ONNX Runtime on the CPU or a GPU, and PyTorch."""
