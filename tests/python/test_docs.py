"""The manual's snippets run as printed."""

import re
import sys

import pytest

from shell import ROOT, run


def snippets(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("python", "gemm", "mamba", "residual", "serving-helpers")),
    ],
)
def test_python_snippets(page, device):
    names = {}
    for snippet in snippets(page, "python"):
        if device.type == "cuda" or "CUDAGraph" not in snippet:
            exec(snippet.replace('"cuda"', f'"{device}"'), names)
    assert names["out"].isfinite().all()


@pytest.mark.install
@pytest.mark.parametrize("page", ["README.md", "docs/integration.md"])
def test_c_snippets_compile(page, installed, tmp_path):
    (tmp_path / "snippets.c").write_text("\n".join(snippets(page, "c")))
    cache = (ROOT / "build-install/CMakeCache.txt").read_text()
    cuda_headers = re.search(r"KILN_CUDA_INCLUDE:PATH=(.*)", cache)[1]
    includes = [f"-I{installed}/include", f"-isystem{cuda_headers}"]
    warnings = ["-std=c99", "-pedantic", "-Wall", "-Werror"]
    run("cc", *warnings, *includes, "-c", "snippets.c", cwd=tmp_path)


@pytest.mark.install
def test_the_readmes_commands(tmp_path):
    lines = [line for snippet in snippets("README.md", "sh") for line in snippet.splitlines()]
    # The others run these tests, or install as test_install.py does.
    commands = [line for line in lines if line.startswith(("tools/dev run", "kiln "))]
    assert len(commands) > 1
    script = "\n".join(["set -e", f'kiln() {{ {sys.executable} -m kiln "$@"; }}', *commands])
    script = script.replace("report.html", str(tmp_path / "report.html"))
    run("bash", "-c", script, cwd=ROOT, KILN_CACHE=tmp_path / "cache.db")
    assert (tmp_path / "report.html").stat().st_size > 0


def test_the_chart_shows_the_current_figures():
    chart = run(sys.executable, "tools/bench/chart.py", "docs/performance.md", cwd=ROOT)
    assert chart == (ROOT / "docs/speed.svg").read_text(), "Run tools/bench/chart.py"
