"""Every page of the built site."""

import functools
import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote, urldefrag, urlsplit

import pytest
import yaml
from playwright.sync_api import expect

SITE = Path(os.environ["TORCHDIET_SITE"]).resolve()
TOC = yaml.safe_load((Path(__file__).parents[2] / "_toc.yml").read_text())
LISTED = [TOC["root"], *(page["file"] for part in TOC["parts"] for page in part["chapters"])]
CHAPTERS = [f"{name}.html" for name in LISTED if name.startswith("notebooks/")]
PAGES = sorted(
    {f"{name}.html" for name in LISTED}
    | {path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html")}
    - {"index.html", *(f"_static/{path.name}" for path in SITE.glob("_static/*"))}
)
PHONE = {"width": 360, "height": 740}

# Wide code may scroll in a box of its own. Anything else must fit the screen.
STICKING_OUT = """() => {
  const width = document.documentElement.clientWidth;
  const text = document.querySelector("article, .bd-search-container");
  const scrolls = (box) => box != text &&
    (/auto|scroll/.test(getComputedStyle(box).overflowX) || scrolls(box.parentElement));
  const found = document.documentElement.scrollWidth > width ? ["the page scrolls sideways"] : [];
  const walker = document.createTreeWalker(text);
  while (walker.nextNode()) {
    const node = walker.currentNode, range = document.createRange();
    range.selectNode(node);
    const box = (node.getBoundingClientRect ? node : range).getBoundingClientRect();
    if (box.width > 1 && (box.right > width + 1 || box.left < -1) && !scrolls(node.parentElement))
      found.push(`${node.nodeName}: ${node.textContent.trim().slice(0, 60)}`);
  }
  for (const whole of text.querySelectorAll("table, .formula math")) {
    const parts = [...whole.querySelectorAll("td, mi, mn, mo")];
    if (parts.some((part) => part.getBoundingClientRect().right > width + 1))
      found.push(`part of this is out of sight: ${whole.textContent.trim().slice(0, 60)}`);
  }
  return found;
}"""
CONTENT = """() => ({
  heading: document.querySelector("article h1, .bd-search-container h1")?.textContent ?? "",
  links: [...document.querySelectorAll("a[href]")].map((a) => a.href),
  prose: [...document.querySelectorAll("article p, article li")].map((e) => e.textContent).join(),
  code: [...document.querySelectorAll("article pre")].map((e) => e.textContent).join("\\n"),
  ids: [...document.querySelectorAll("[id]")].map((element) => element.id),
  images: [...document.images].map((i) => ({src: i.src, alt: i.alt, width: i.naturalWidth,
                                            figure: !!i.closest("article"),
                                            enlarges: !!i.closest("a.enlarge")})),
})"""


@dataclass
class Visit:
    """What the browser found on a page."""

    faults: list = field(default_factory=list)
    content: dict = field(default_factory=dict)
    sticking_out: list = field(default_factory=list)


@pytest.fixture(scope="module")
def visit(browser, base):
    """Opens each page once, on a phone's screen, with its answers unfolded."""

    @functools.cache
    def visit(name):
        seen = Visit()
        with browser.new_page() as page:
            page.on("pageerror", lambda error: seen.faults.append(f"script error: {error}"))
            page.on("requestfailed", lambda request: seen.faults.append(f"lost {request.url}"))
            page.on("response", lambda r: r.ok or seen.faults.append(f"{r.status} for {r.url}"))
            page.set_viewport_size(PHONE)
            page.goto(base + name)
            page.evaluate(
                "document.querySelectorAll('article details').forEach(d => d.open = true)"
            )
            page.evaluate("window.fitTables?.()")  # as the events of unfolding will, a moment later
            seen.content, seen.sticking_out = page.evaluate(CONTENT), page.evaluate(STICKING_OUT)
        return seen

    return visit


@pytest.mark.parametrize("name", PAGES)
def test_the_page_loads_with_nothing_from_another_host(visit, name):
    assert visit(name).faults == []
    assert visit(name).content["heading"].strip()


@pytest.mark.parametrize("name", PAGES)
def test_images_show_and_figures_have_alt_text(visit, name):
    images = visit(name).content["images"]
    assert [image["src"] for image in images if not image["width"]] == []
    figures = [image for image in images if image["figure"]]
    assert figures or name not in CHAPTERS
    assert [f["src"] for f in figures if not f["alt"] or f["alt"].endswith(".png")] == []
    assert [f["src"] for f in figures if not f["enlarges"]] == []


@pytest.mark.parametrize("name", PAGES)
def test_internal_links_reach_a_file_and_an_anchor(visit, base, name):
    def resolves(link):
        address, anchor = urldefrag(link)
        target = unquote(address.removeprefix(base).partition("?")[0])
        if not address.startswith(base) or not (SITE / target).is_file():
            return False
        return not anchor or unquote(anchor) in visit(target).content["ids"]

    links = {
        link for link in visit(name).content["links"] if urlsplit(link).hostname == "127.0.0.1"
    }
    assert links
    assert sorted(link for link in links if not resolves(link)) == []


@pytest.mark.parametrize("name", PAGES)
def test_nothing_overflows_a_phone(visit, name):
    assert visit(name).sticking_out == []


@pytest.mark.parametrize("name", CHAPTERS)
def test_the_colab_link_opens_a_copy_that_installs_this_commit_on_a_gpu(visit, name):
    notebook = name.replace(".html", ".ipynb")
    links = [link for link in visit(name).content["links"] if "colab.research" in link]
    assert len(links) == 1, "build the site with --repository"
    form = rf"https://colab\.research\.google\.com/github/([^/]+/[^/]+)/blob/colab/{notebook}"
    match = re.fullmatch(form, links[0])
    assert match, links
    assert any(link.endswith(f"/_sources/{notebook}") for link in visit(name).content["links"])
    line = rf'REPOSITORY = "https://github\.com/{re.escape(match[1])}@[0-9a-f]{{40}}"'
    for folder in (SITE.parent / "colab", SITE / "_sources"):  # the second is the download
        copy = json.loads((folder / notebook).read_text())
        assert re.search(line, "".join(copy["cells"][0]["source"])), "build it from a clone"
        assert copy["metadata"]["accelerator"] == "GPU"


@pytest.mark.parametrize("name", CHAPTERS)
def test_no_markup_is_left_in_a_chapter(visit, name):
    assert "# @title" not in visit(name).content["code"]
    assert not re.findall(r"\$\$|\\(?:frac|sum|partial)|</?details", visit(name).content["prose"])


def test_install_commands_have_the_repositorys_address(visit):
    (link,) = [link for link in visit(CHAPTERS[0]).content["links"] if "colab.research" in link]
    repository = re.search("/github/(.+?)/blob/", link)[1]
    assert f"git+https://github.com/{repository}" in visit("book/running.html").content["code"]


def test_a_figure_opens_larger_on_a_phone(browser, base):
    with browser.new_page() as page:
        page.set_viewport_size({"width": 390, "height": 844})
        page.goto(base + CHAPTERS[1])
        page.locator("article img").first.click()
        large = page.locator("dialog.enlarged img")
        assert large.bounding_box()["width"] > 700
        page.get_by_role("button", name="Close", exact=True).click()
        expect(large).to_be_hidden()


@pytest.mark.parametrize("name", [CHAPTERS[1], "book/api.html"])
def test_the_copy_button_gives_code_that_compiles(browser, base, name):
    with browser.new_page() as page:
        page.goto(base + name)
        page.evaluate(
            "document.addEventListener('copy', () => copied = document.activeElement.value)"
        )
        page.locator("article button.copybtn").first.click()
        copied = page.evaluate("copied")
        assert "torch" in copied
        compile(copied, name, "exec")


@pytest.mark.parametrize(
    ("words", "right_page"),
    [
        ("CUDA out of memory", "book/out_of_memory"),
        ("OOM", "book/out_of_memory"),
        ("OOM", "notebooks/03_unet_oom"),
        ("unet", "notebooks/03_unet_oom"),
        ("unet", "notebooks/06_making_it_fit"),
        ("DiceCELoss", "book/switching"),
        ("memory leak", "notebooks/04_tensor_growth"),
        ("sliding window", "notebooks/08_predicting"),
    ],
)
def test_a_search_has_the_right_page_among_its_first_three_results(
    browser, base, words, right_page
):
    with browser.new_page() as page:
        page.goto(f"{base}search.html?q={quote(words)}")
        expect(page.locator(".search-summary")).to_contain_text("finished", timeout=60_000)
        links = page.locator("#search-results li > a").evaluate_all("all => all.map(a => a.href)")
    assert any(link.startswith(f"{base}{right_page}.html") for link in links[:3]), links


def test_a_reader_at_the_front_door_finds_out_of_memory(browser, base):
    with browser.new_page() as page:
        page.goto(base)
        page.wait_for_url(f"{base}{TOC['root']}.html")
        page.locator(".search-button__button").locator("visible=true").first.click()
        page.keyboard.type("out of memory")
        page.keyboard.press("Enter")
        result = page.locator("#search-results a[href*='03_unet_oom']").first
        expect(result).to_be_visible(timeout=60_000)
        result.click()
        page.wait_for_url("**/notebooks/03_unet_oom.html*")
        expect(page.locator("article")).to_contain_text("out of memory", ignore_case=True)
