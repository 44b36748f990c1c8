"""tests/data/abi.txt lists what a program built against any release may rely on. It only grows."""

import re

import pytest

from shell import ROOT, run

SOURCE = "".join(path.read_text() for path in sorted((ROOT / "include/kiln").glob("*.h")))
HEADER = re.sub(r"/\*.*?\*/", "", SOURCE, flags=re.DOTALL)


def one_line(text):
    return " ".join(text.split())


def statements():
    """C that prints every constant, member and size."""
    for kind, body, name in re.findall(r"typedef (enum|struct) \w+ \{(.*?)\} (\w+);", HEADER, re.S):
        if kind == "enum":
            for constant in re.findall(r"KILN_\w+", body):
                yield f'printf("constant {constant} = %d\\n", {constant});'
            continue
        members = [one_line(member) for member in body.split(";")[:-1]]
        for member in members:
            field = re.search(r"(\w+)(\)\(.*)?$", member)[1]
            yield f'printf("member {name} at %zu: {member}\\n", offsetof({name}, {field}));'
        if members[0] != "size_t size":
            yield f'printf("size {name} = %zu\\n", sizeof({name}));'


@pytest.mark.install
def test_the_symbols_and_layouts_are_those_listed(tmp_path, installed):
    source = tmp_path / "layouts.c"
    body = "\n".join(statements())
    source.write_text(f"#include <kiln/kiln.h>\n#include <stdio.h>\nint main(void) {{\n{body}\n}}")
    run("cc", "-std=c99", "-I", installed / "include", source, "-o", tmp_path / "layouts")
    found = run(tmp_path / "layouts").splitlines()

    declared = re.findall(r"^(?:KILN_API |(?=typedef \w+ \(\*))(.*?);", HEADER, re.S | re.M)
    found += [f"function {one_line(declaration)}" for declaration in declared]
    library = installed / "lib/libkiln.so"
    symbols = run("nm", "--dynamic", "--defined-only", "--format=posix", library)
    found += [f"symbol {line.split()[0]}" for line in symbols.splitlines()]
    found += re.findall(r"soname: \S+", run("readelf", "--dynamic", library))

    listed = (ROOT / "tests/data/abi.txt").read_text().splitlines()
    assert not set(listed) - set(found), "This change breaks programs that are already built"
    added = [line for line in found if line not in listed]
    assert not added, "Add to tests/data/abi.txt:\n" + "\n".join(added)
