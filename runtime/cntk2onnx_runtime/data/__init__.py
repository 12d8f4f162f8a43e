"""Data files: .npz, .npy and CNTK Text Format, read and written in batches."""

from cntk2onnx_runtime.data.batches import Batch
from cntk2onnx_runtime.data.reading import DataFile, match_streams, open_data
from cntk2onnx_runtime.data.writing import Writer, open_writer

__all__ = ["Batch", "DataFile", "Writer", "match_streams", "open_data", "open_writer"]
