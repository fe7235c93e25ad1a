"""A report on a plan, as one page that needs no network."""

import json
from pathlib import Path
from string import Template

from nnsched.cli.page.drawing import draw
from nnsched.cli.report import Json
from nnsched.cli.terminal import printable
from nnsched.cli.wording import Wording, short_name, summary, warnings_of

_FOLDER = Path(__file__).parent


def render(report: Json) -> str:
    """The model's text reaches the page only as JSON, and the script only ever makes text nodes of it."""
    steps = [{key: step[key] for key in step if key != "operations"} for step in report["steps"]]
    data = {
        **report,
        **draw(report),
        "steps": steps,
        "facts": [summary(report), Wording(report).android()],
        "warnings": warnings_of(report),
    }
    return Template(_read("page.html")).substitute(
        style=_read("page.css"),
        script="".join(map(_read, ("page.js", "graph.js", "timeline.js", "details.js"))),
        data=json.dumps(_printable(data), separators=(",", ":")).replace("<", r"\u003c"),
    )


def _read(name: str) -> str:
    return (_FOLDER / name).read_text("utf-8")


def _printable(value: object) -> object:
    """A tensor also gets a short label. Its whole name stays, for the search and a tooltip."""
    if isinstance(value, dict):
        if "tensor" in value and value.get("name"):
            value = {**value, "label": short_name(value)}
        return {key: _printable(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_printable(each) for each in value]
    return printable(value) if isinstance(value, str) else value
