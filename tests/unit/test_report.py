from html.parser import HTMLParser

from raybootstrap.core.findings import error
from raybootstrap.model.results import ReportResult
from raybootstrap.render.report import html
from tests.unit.clusters import eight_gpus, facts, plan_of
from tests.unit.test_search import examine

HOSTILE = '"><script>alert(1)</script><img src=x>{{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_text_from_hosts_stays_text_and_nothing_is_fetched_or_leaked():
    hosts = [facts(number, gpu_report=eight_gpus(name=HOSTILE)) for number in (1, 2)]
    planned = plan_of(hosts, host_keys={"env": {"HF_TOKEN": "hush"}})
    finding = error("job-failed", ["gpu01"], f"{HOSTILE} https://me:hush@proxy", HOSTILE)

    page = Page(html(ReportResult(plan=planned, check=examine(16, pairs=True), findings=(finding,))))

    assert page.text.count(HOSTILE) == 3 and "hush" not in page.text and "polyline" in page.tags
    assert not page.tags & {"script", "img", "link"} and not page.attributes & {"src", "href"}


def test_a_cluster_with_no_plan_and_no_check():
    planned = plan_of([facts(1, pythons=())])
    text = Page(html(ReportResult(plan=planned, check=None, findings=planned.findings))).text
    assert "ray-missing" in text and "Nothing was measured" in text
