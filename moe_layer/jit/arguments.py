"""The struct that a kernel takes, declared by its fields' names. Each compile holds the declaration against the C++."""

import struct
from collections.abc import Iterator


class Struct:
    """A C++ struct. Called with its fields by name, it gives their bytes.

    A declaration is a type and its fields' names, in order. The type is another Struct, or a code of `struct` such as
    "P" for a pointer. `name[4]` is an array of structs, given as bytes. `name?` may be left out, and is then zero.
    """

    def __init__(self, *declarations: "tuple[str | Struct, str]", alignment: int = 1) -> None:
        self.fields: dict[str, tuple[str | Struct, int, int]] = {}  # a name's type, offset and size
        self._zeros: dict[str, object] = {}
        layout, end = "=", 0
        for kind, declared in ((kind, name) for kind, names in declarations for name in names.split()):
            name, _, count = declared.rstrip("?]").partition("[")
            if isinstance(kind, Struct):
                size, aligned = kind.size * int(count or 1), kind.alignment
            else:
                size, aligned = struct.calcsize(kind), struct.calcsize(kind[-1])
            code = f"{size}s" if isinstance(kind, Struct) else kind.replace("P", "Q")
            if declared.endswith("?"):
                self._zeros[name] = b"" if code.endswith("s") else 0
            padding = -end % aligned
            self.fields[name + ("[0]" if count else "")] = kind, end + padding, size // int(count or 1)
            layout, end, alignment = f"{layout}{padding}x{code}", end + padding + size, max(alignment, aligned)
        self.alignment: int = alignment
        self.size: int = end + -end % alignment
        self._pack = struct.Struct(f"{layout}{self.size - end}x").pack
        self._names = [name.removesuffix("[0]") for name in self.fields]

    def __call__(self, **fields: object) -> bytes:
        fields = self._zeros | fields
        try:
            values = [fields.pop(name) for name in self._names]
        except KeyError as name:
            raise TypeError(f"the kernel's argument {name} is missing") from None
        if fields:
            raise TypeError(f"the kernel has no argument {next(iter(fields))!r}")
        return self._pack(*values)

    def assertions(self, path: str = "", start: int = 0) -> Iterator[str]:
        """C++ that compiles only if `Args` has each field there, of that size and kind. See common/arguments.cuh."""
        for name, (kind, offset, size) in self.fields.items():
            code = kind if kind in ("P", "f", "d") else "-"
            yield f"MOE_ARGUMENT({path}{name}, {start + offset}, {size}, '{code}');"
            if isinstance(kind, Struct):
                yield from kind.assertions(f"{path}{name}.", start + offset)
