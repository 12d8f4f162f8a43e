"""Stands in for `cntk.contrib`, to say why it cannot be imported."""

raise ImportError(
    "cntk.contrib (crosstalk, crosstalkcaffe, deeprl and netopt) is not available. Run it once on Microsoft's CNTK "
    "and load the model that it saves. In place of netopt's quantization, use cntk2onnx.convert(quantize='int8')."
)
