"""ONNX and int8 files, their timings, and export folders with the script that they carry."""
