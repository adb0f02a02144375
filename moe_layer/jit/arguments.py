"""The struct that a kernel takes, declared by its fields' names. Each compile holds the declaration against the C++."""

import struct
from collections.abc import Callable, Iterator


class Struct:
    """A C++ struct. `pack` takes its fields by name, and gives their bytes.

    A declaration is a type and its fields' names, in order. The type is another Struct, or a code of `struct` such as
    "P" for a pointer. `name[4]` is an array of structs, given as bytes. `name?` may be left out, and is then zero.
    """

    def __init__(self, *declarations: "tuple[str | Struct, str]", alignment: int = 1) -> None:
        self.fields: dict[str, tuple[str | Struct, int, int]] = {}  # a name's type, offset and size
        layout, end, parameters = "=", 0, {}
        for kind, declared in ((kind, name) for kind, names in declarations for name in names.split()):
            name, _, count = declared.rstrip("?]").partition("[")
            code = f"{kind.size * int(count or 1)}s" if isinstance(kind, Struct) else kind.replace("P", "Q")
            size, aligned = (
                struct.calcsize(code),
                kind.alignment if isinstance(kind, Struct) else struct.calcsize(code[-1]),
            )
            start = end + -end % aligned
            parameters[name] = name + ("" if declared[-1] != "?" else "=b''" if code[-1] == "s" else "=0")
            self.fields[name + ("[0]" if count else "")] = kind, start, size // int(count or 1)
            layout, end, alignment = f"{layout}{start - end}x{code}", start + size, max(alignment, aligned)
        self.alignment: int = alignment
        self.size: int = end + -end % alignment
        # A real signature checks the names several times as fast as any loop, and an eager call has a hundred.
        source = f"lambda *, {', '.join(parameters.values())}: _pack({', '.join(parameters)})"
        self.pack: Callable[..., bytes] = eval(source, {"_pack": struct.Struct(f"{layout}{self.size - end}x").pack})

    def assertions(self, path: str = "", start: int = 0) -> Iterator[str]:
        """C++ that compiles only if `Args` has each field there, of that size and kind. See common/arguments.cuh."""
        for name, (kind, offset, size) in self.fields.items():
            code = kind if kind in ("P", "f", "d") else "-"
            yield f"MOE_ARGUMENT({path}{name}, {start + offset}, {size}, '{code}');"
            if isinstance(kind, Struct):
                yield from kind.assertions(f"{path}{name}.", start + offset)
