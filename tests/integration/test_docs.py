"""The manual against the code."""

import re

from tests.support.config_reference import reference
from tests.support.runs import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_config_reference_is_current():
    assert (ROOT / "docs/config.md").read_text() == reference(), "run `make docs`"


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert links and [link for page, link in links if not (page.parent / link).exists()] == []


def test_every_key_that_a_page_sets_exists():
    known = set(re.findall(r"^\| `([\w.]+)`", reference(), re.MULTILINE))
    known |= {f"{section}.name" for section in re.findall(r"^## (\w+): ", reference(), re.MULTILINE)}
    sections = "|".join({key.partition(".")[0] for key in known})
    used = {key for page in PAGES for key in re.findall(rf"[` ]((?:{sections})\.[\w.]+)=", page.read_text())}
    tables = ("model.config.", "model.decoder.", "cluster.labels.", "cluster.resources.")
    assert len(used) > 20 and {key for key in used if not key.startswith(tables)} <= known
