"""The protobuf format of CNTK's Python, C# and C++ APIs."""
