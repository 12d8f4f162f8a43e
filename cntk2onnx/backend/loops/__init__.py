"""How recurrences run: on ONNX's LSTM, GRU and RNN or as a Scan, and over which rows at a time."""
