"""Stand-ins for the constants of torch that a `.pt2` gives by number. Each prints as torch's."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constant:
    name: str

    def __repr__(self) -> str:
        return f"torch.{self.name}"


@dataclass(frozen=True, slots=True, repr=False)
class Dtype(Constant):
    itemsize: int


DTYPES = {
    1: Dtype("uint8", 1),
    2: Dtype("int8", 1),
    3: Dtype("int16", 2),
    4: Dtype("int32", 4),
    5: Dtype("int64", 8),
    6: Dtype("float16", 2),
    7: Dtype("float32", 4),
    8: Dtype("float64", 8),
    9: Dtype("complex32", 4),
    10: Dtype("complex64", 8),
    11: Dtype("complex128", 16),
    12: Dtype("bool", 1),
    13: Dtype("bfloat16", 2),
    28: Dtype("uint16", 2),
    29: Dtype("float8_e4m3fn", 1),
    30: Dtype("float8_e5m2", 1),
    31: Dtype("float8_e4m3fnuz", 1),
    32: Dtype("float8_e5m2fnuz", 1),
    33: Dtype("float8_e8m0fnu", 1),
    34: Dtype("uint32", 4),
    35: Dtype("uint64", 8),
}
_LAYOUTS = "sparse_coo sparse_csr sparse_csc sparse_bsr sparse_bsc _mkldnn strided"
LAYOUTS = dict(enumerate(map(Constant, _LAYOUTS.split()), 1))
_MEMORY_FORMATS = "contiguous_format channels_last channels_last_3d preserve_format"
MEMORY_FORMATS = dict(enumerate(map(Constant, _MEMORY_FORMATS.split()), 1))
