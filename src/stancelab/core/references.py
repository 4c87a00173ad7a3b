"""A bibliography entry, and its formatting as text and as BibTeX."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

# In BibTeX's convention, this last author stands for "et al.".
OTHER_AUTHORS = "others"
_VENUE_FIELD_BY_TYPE = {"article": "journal", "inproceedings": "booktitle", "book": "publisher", "misc": "howpublished"}


@dataclass(frozen=True)
class Reference:
    """A bibliography entry."""

    entry_type: Literal["article", "inproceedings", "book", "misc"]
    # Each as "Du, J.", or an organization's name without a comma.
    authors: Sequence[str]
    year: int | None
    title: str
    # The journal, conference, publisher or archive.
    venue: str = ""
    volume: str = ""
    # The issue number, under its BibTeX name.
    number: str = ""
    # Such as "31-41".
    pages: str = ""

    @property
    def bibtex_key(self) -> str:
        """The first author's last name, the year and the title's first long word, such as `du2017stance`."""
        author = self.authors[0].partition(",")[0] if self.year else ""
        title_word = next(word for word in re.findall(r"[A-Za-z]+", self.title) if len(word) > 2)
        return re.sub(r"[^a-z0-9]", "", f"{author}{self.year or ''}{title_word}".lower())

    def format_text(self) -> str:
        """Return the entry for a list of references."""
        *leading_authors, last_author = self.authors
        if leading_authors:
            last_author = "et al." if last_author == OTHER_AUTHORS else f"and {last_author}"
        authors = ", ".join([*leading_authors, last_author])
        volume_and_issue = f"{self.volume}({self.number})" if self.number else self.volume
        publication_details = ", ".join(filter(None, [self.venue, volume_and_issue, self.pages.replace("-", "–")]))
        sentences = [f"{authors} ({self.year})" if self.year else authors, self.title, publication_details]
        return " ".join(f"{sentence}." for sentence in sentences if sentence)

    def format_bibtex(self) -> str:
        """Return the BibTeX entry. Braces keep the title's capitals, and an organization's name whole."""
        authors = [name if "," in name or name == OTHER_AUTHORS else f"{{{name}}}" for name in self.authors]
        fields = {
            "author": " and ".join(authors),
            "title": f"{{{self.title}}}",
            _VENUE_FIELD_BY_TYPE[self.entry_type]: self.venue,
            "volume": self.volume,
            "number": self.number,
            "pages": self.pages.replace("-", "--"),
            "year": str(self.year or ""),
        }
        lines = [f"  {name} = {{{value}}},\n" for name, value in fields.items() if value]
        return f"@{self.entry_type}{{{self.bibtex_key},\n{''.join(lines)}}}\n".replace("&", r"\&")
