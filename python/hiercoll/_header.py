"""The numbers, structs and functions of hiercoll.h. They are read from that file, since Go may not be loaded yet."""

import ctypes
import re
from pathlib import Path
from typing import Any

_TEXT = re.sub(r"//.*", "", Path(__file__).with_name("hiercoll.h").read_text())

NUMBERS = {
    name: number
    for body in re.findall(r"enum \w+ \{(.*?)\}", _TEXT, re.DOTALL)
    for number, name in enumerate(re.findall(r"HIER_(\w+)", body))
}


def _type_of(declaration: str) -> Any:  # noqa: ANN401
    """Returns the type of a field, an argument or a result. Each is a pointer, a bool or an integer of 64 bits."""
    if "*" in declaration:
        return ctypes.c_char_p if "char" in declaration else ctypes.c_void_p
    return {"bool": ctypes.c_bool, "void": None}.get(declaration.split()[0], ctypes.c_int64)


def struct_type(name: str) -> type[ctypes.Structure]:
    body = _TEXT.split(f"struct {name} {{")[1].split("}")[0]
    fields = [(field, _type_of(kind)) for kind, field in re.findall(r"([^;]*?)(\w+);", body)]
    return type(name, (ctypes.Structure,), {"_fields_": fields})


def prototypes() -> dict[str, tuple[Any, list[Any]]]:
    """Returns the types of each function's result and arguments."""
    return {
        name: (_type_of(result), [_type_of(each) for each in arguments.split(",") if each != "void"])
        for result, name, arguments in re.findall(r"^(\w+ \*?)(hier[A-Z]\w+)\((.*)\);", _TEXT, re.MULTILINE)
    }
