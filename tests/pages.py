"""A page as its reader sees it."""

from html.parser import HTMLParser


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.charts, self.texts = [], [], []
        self.feed(source)
        self.text = " ".join(self.texts)

    @classmethod
    def of(cls, run):
        return cls((run / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "svg":
            self.charts.append(dict(attributes)["aria-label"])

    def handle_data(self, data):
        if data.strip() and self.lasttag != "style":
            self.texts.append(data.strip())

    def row(self, name, cells):
        """The cells that follow the last mention of `name`."""
        place = len(self.texts) - self.texts[::-1].index(name)
        return self.texts[place : place + cells]
