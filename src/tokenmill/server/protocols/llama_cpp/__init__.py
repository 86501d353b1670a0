"""The route of llama.cpp's own that editors use for code completion."""

from tokenmill.server.operation import model_operation
from tokenmill.server.protocols.llama_cpp.infill import INFILL, InfillBody

OPERATIONS = [model_operation("/infill", "Fill in the code between a prefix and a suffix", INFILL, InfillBody)]
