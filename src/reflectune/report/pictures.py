"""A sweep's plots as image files."""

import base64
from dataclasses import dataclass
from pathlib import Path

from reflectune.report.overview import checkpoint_in_focus
from reflectune.store.atomic import replacing
from reflectune.store.results import read_question_results, read_results


@dataclass(frozen=True)
class Picture:
    """A plot that has been drawn."""

    name: str
    section: str
    title: str
    caption: str
    folded: bool
    png: str  # base64
    svg: str

    @property
    def address(self) -> str:
        """The image itself as a URL, so that the page needs no other file."""
        return f"data:image/png;base64,{self.png}"


def save(pictures: list[Picture], folder: Path) -> None:
    """Replace the plots, so that none of an earlier sweep passes for this one's."""
    for stale in (*folder.glob("*.png"), *folder.glob("*.svg")):
        stale.unlink()
    for picture in pictures:
        for suffix, content in (("png", base64.b64decode(picture.png)), ("svg", picture.svg.encode())):
            with replacing(folder / f"{picture.name}.{suffix}") as file:
                file.write(content)


def pictures_of(sweep: Path) -> list[Picture]:
    from reflectune.report.drawing import rendered, styled
    from reflectune.report.plots import all_plots

    results, pictures = read_results(sweep), []
    with styled():
        for plot in all_plots(results, list(read_question_results(sweep)), checkpoint_in_focus(results)):
            png, svg = rendered(plot)
            words = plot.name, plot.section, plot.title, plot.caption
            pictures.append(Picture(*words, plot.folded, base64.b64encode(png).decode(), svg.decode()))
    return pictures
