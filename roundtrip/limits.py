"""What a file may ask of us. Each limit is far above what real models need, and is refused quickly."""

# Graphs within graphs (If, Loop, Scan), and functions that call functions.
MAX_NESTING = 24
# Nodes in a file, with those of its subgraphs and functions.
MAX_NODES = 1_000_000
# Nodes once every call of a function is replaced by its body.
MAX_EXPANDED_NODES = 2_000_000
# The JSON in which a saved model records its modules.
MAX_RECORD_BYTES = 256 << 20
# The work of building a record's model, in values of generated code: what any file may ask, and a larger one.
FREE_RECORD_COST = 400_000
RECORD_COST_PER_BYTE = 4
# Constants that loading computes from the file, such as a ConstantOfShape or a dense copy of a sparse tensor.
MAX_CONSTANT_BYTES = 1 << 30
# Declared sizes: the axes of a tensor, and the product of those that are not empty.
MAX_RANK = 32
MAX_ELEMENTS = 1 << 48
# What any file may take, and how much more for each of its bytes, those of its external data included.
# See `roundtrip/budget.py` for steps. Bytes are those of all tensors that are read or computed.
FREE_STEPS, STEPS_PER_BYTE = 1_000_000, 16
FREE_BYTES, BYTES_PER_BYTE = 32 << 20, 64
