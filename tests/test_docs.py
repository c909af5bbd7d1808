"""The manual's examples run, its links lead somewhere, and its reference is whole."""

import ast
import re
from pathlib import Path

import pytest

import otel_gpu
from otel_gpu._config import settings, standard
from otel_gpu._core import losses
from otel_gpu._model import names
from tests.support.programs import ROOT, one

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S), 1)
}
NAMESPACES = (
    "checkpoint|code|distributed|error|exception|gen_ai|generation|gpu|host|http|hw|inference|optimizer"
)
NAMESPACES += "|dataloader|engine|graph|model|otel_gpu|process|service|span|torch|training|url"
DECLARED = {value for name, value in vars(names).items() if name.isupper() and "." in value}


def quoted(page):
    return set(re.findall(r"`([^`\n]+)`", (ROOT / "docs" / page).read_text()))


def strings_in_the_source():
    for path in set((ROOT / "otel_gpu").rglob("*.py")) - {Path(names.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield node.value


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(programs, name):
    script = programs.write(EXAMPLES[name], prelude=False)
    profiling = {"OTEL_GPU_PROFILE_DIR": programs.home / "profiles", "OTEL_GPU_PROFILE_TOKEN": "token"}
    result = programs.finish(programs.launch(script, **(profiling if "profiling" in name else {})))
    assert result.warnings == []
    assert result.spans or "configure()" not in EXAMPLES[name]


@pytest.mark.gpu
def test_the_readmes_example_gives_what_its_picture_shows(programs):
    script = programs.write(EXAMPLES["README.md-1"], prelude=False)
    attributes = one(programs.finish(programs.launch(script, RANK=0)).spans, "forward")["attributes"]
    assert attributes["gpu.elapsed_ms"] > 0
    assert attributes["gpu.memory.peak_bytes"] >= 2 * 8192 * 4096 * 4
    assert attributes["distributed.rank"] == 0


def test_the_reference_has_every_setting_and_no_other():
    declared = {variable.name for variable in settings.VARIABLES} | set(standard.VARIABLES)
    documented = {word for word in quoted("api.md") if re.fullmatch(r"(OTEL_|TRACE)[A-Z_]+", word)}
    per_signal = {name for name in declared if re.search("OTLP_(TRACES|METRICS)_", name)}
    assert documented - per_signal == declared - per_signal


def test_the_reference_has_every_attribute_and_metric_and_no_other():
    def dotted(words):
        return {word for word in words if re.fullmatch(rf"({NAMESPACES})\.[a-z_.]+", word)}

    documented = dotted(word.removesuffix("<name>") for word in quoted("attributes.md"))
    assert documented - {"otel_gpu.spans", "otel_gpu.training"} == DECLARED  # loggers


def test_no_name_is_spelled_out_a_second_time():
    assert DECLARED.isdisjoint(strings_in_the_source())


def test_the_reference_has_every_public_name_and_every_reason():
    assert set(otel_gpu.__all__) <= quoted("api.md")
    assert set(losses.totals()) <= quoted("production.md")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
