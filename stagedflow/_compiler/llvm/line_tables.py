"""Debug metadata that attributes instructions to the user's source lines."""

import os


def _quote(text: str) -> str:
    escape = lambda byte: chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
    return f'"{"".join(map(escape, os.fsencode(text)))}"'


class LineTable:
    def __init__(self) -> None:
        # The number of each node, by its text.
        self._nodes: dict[str, int] = {}
        unit = f"language: DW_LANG_Python, file: {self._get_file('kernel')}, emissionKind: LineTablesOnly"
        self._compile_unit = self._get_node(f"distinct !DICompileUnit({unit})")

    def _get_node(self, text: str) -> str:
        return f"!{self._nodes.setdefault(text, len(self._nodes))}"

    def _get_file(self, path: str) -> str:
        return self._get_node(f'!DIFile(filename: {_quote(path)}, directory: "")')

    def get_subprogram(self, function_name: str) -> str:
        fields = f'name: "{function_name}", file: {self._get_file("kernel")}, type: !DISubroutineType(types: !{{}})'
        return self._get_node(
            f"distinct !DISubprogram({fields}, spFlags: DISPFlagDefinition, unit: {self._compile_unit})"
        )

    def format_location(self, function_name: str, location: str) -> str:
        """Return the suffix of an instruction. `location` is `file:line`, or empty if it is unknown."""
        (path, _, line), scope = location.rpartition(":"), self.get_subprogram(function_name)
        if path:
            scope = self._get_node(
                f"!DILexicalBlockFile(scope: {scope}, file: {self._get_file(path)}, discriminator: 0)"
            )
        return f", !dbg {self._get_node(f'!DILocation(line: {line or 0}, scope: {scope})')}"

    def format_metadata(self) -> list[str]:
        version = self._get_node('!{i32 2, !"Debug Info Version", i32 3}')
        named = [f"!llvm.dbg.cu = !{{{self._compile_unit}}}", f"!llvm.module.flags = !{{{version}}}"]
        return [*named, *(f"!{number} = {text}" for text, number in self._nodes.items())]
