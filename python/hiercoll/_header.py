"""The numbers and structs of hiercoll.h. They are read from that file, since Go may not be loaded yet."""

import ctypes
import re
from pathlib import Path

_TEXT = re.sub(r"//.*", "", Path(__file__).with_name("hiercoll.h").read_text())

NUMBERS = {
    name: number
    for body in re.findall(r"enum \w+ \{(.*?)\}", _TEXT, re.DOTALL)
    for number, name in enumerate(re.findall(r"HIER_(\w+)", body))
}


def struct_type(name: str) -> type[ctypes.Structure]:
    """Returns a struct whose fields are all integers of 64 bits, texts or other pointers."""
    body = _TEXT.split(f"struct {name} {{")[1].split("}")[0]
    fields = [
        (field, ctypes.c_char_p if "char" in kind else ctypes.c_void_p if "*" in kind else ctypes.c_int64)
        for kind, field in re.findall(r"([^;]*?)(\w+);", body)
    ]
    return type(name, (ctypes.Structure,), {"_fields_": fields})
