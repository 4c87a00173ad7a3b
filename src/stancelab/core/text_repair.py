"""Repair of post texts in which an export left HTML, entities, escape sequences or mojibake.

Each step first tests for its own kind of corruption with a substring test or one regular expression, so a clean text
reaches no parser, and a process that sees only clean texts imports none.
"""

import json
import re
from contextlib import suppress
from functools import cache

# Nested corruption, such as escaped HTML that holds entities, takes one pass for each layer.
_MAX_PASSES = 8

_BLOCK_TAGS = (
    "p,div,br,hr,li,ul,ol,dl,dt,dd,blockquote,pre,h1,h2,h3,h4,h5,h6,table,tr,td,th,"
    "section,article,header,footer,figure,figcaption,body,html"
)
_INLINE_TAGS = "a,span,b,i,u,em,strong,code,font,sub,sup,small,mark,del,strike,abbr,cite,ins,q,tt,kbd,center"
_TAG_NAME = f"(?:{_BLOCK_TAGS},{_INLINE_TAGS})".replace(",", "|")
_ATTRIBUTE = r"""\s++[\w:-]++\s*+=\s*+(?:"[^"<]*+"|'[^'<]*+'|[^\s<>]++)"""
# Tags that show a text to be HTML without a closing tag. Hacker News separates paragraphs with a bare <p>.
_STANDALONE_TAG_PATTERN = re.compile(
    rf"<(?:w?br|p|hr)\s*+/?>|</br>|<(?:{_TAG_NAME}|img){_ATTRIBUTE}[^<>]*+>", re.IGNORECASE
)
_PAIRED_TAG_PATTERN = re.compile(rf"<(/?)({_TAG_NAME})>", re.IGNORECASE)
# As in "<3" or "a<b and c>d", which an HTML parser would take for the start of a tag.
_LITERAL_LESS_THAN_PATTERN = re.compile(r"<(?!/?[a-zA-Z][\w:-]*+(?:\s*+/?>|\s[^<>=]*+=[^<>]*+>)|![-a-zA-Z])")
_LINE_BREAKS_PATTERN = re.compile(r"(?<![^\S\n])[^\S\n]*+\n\s*+")
_ENTITY_PATTERN = re.compile(r"&#?\w{1,24};")
# An emoji as two entities, one for each half of its UTF-16 surrogate pair. HTML parsers decode each to U+FFFD.
_SURROGATE_ENTITIES_PATTERN = re.compile(
    r"&#(5[56]\d{3}|xd[89ab][0-9a-f]{2});&#(5[67]\d{3}|xd[c-f][0-9a-f]{2});", re.IGNORECASE
)

# R writes <U+8F66>, JSON and Python write \u8f66 or \U0001F600, and Ruby and Rust write \u{8f66}.
_CODE_POINT_ESCAPE_PATTERN = re.compile(
    r"(?i:<U\+([0-9a-f]{4,8})>)|\\u([0-9a-fA-F]{4})|\\U(00[0-9a-fA-F]{6})|\\u\{([0-9a-fA-F]{2,6})\}"
)
# R on Windows writes an emoji's lead byte as <f0>, and its continuation bytes as <U+009F>.
_R_MIXED_BYTES_PATTERN = re.compile(r"<[ef][0-9a-f]>(?:<U\+00[89AB][0-9A-F]>){2,3}")
# Python writes U+00A0 to U+00FF as \xa0 to \xff. Only one next to a letter is decoded, unlike a byte quoted by itself.
_LATIN_1_ESCAPE_PATTERN = re.compile(
    r"(?<=[^\W\d])(?<!\\x[0-9a-f]{2})\\x([a-f][0-9a-f])(?!\\x)|(?<!\S)\\x([c-f][0-9a-f])(?=[a-z])"
)
# Escaped line breaks after a word or in a run, unlike those in "\n" or C:\new. Excel escapes a CR as _x000D_.
_LINE_BREAK_ESCAPES_PATTERN = re.compile(
    r"""(?<=[^\s"'`\\(])(?:\\r|\\n)++(?![a-z"')])|(?:\\r|\\n){2,}+(?!["')])|_x000D_"""
)
# The other escapes of a JSON string are decoded only in a text that has a \uXXXX.
_JSON_CODE_UNIT_ESCAPE_PATTERN = re.compile(r"\\u[0-9a-fA-F]{4}")
_JSON_ESCAPE_PATTERN = re.compile(r'\\[nrt"/]')
# The bytes of non-ASCII characters: R writes <e2><80><99>, and Python writes \xe2\x80\x99.
_BYTE_ESCAPES_PATTERN = re.compile(r"(?:<[89a-f][0-9a-f]>|\\x[89a-f][0-9a-f]){2,}+", re.IGNORECASE)
_NON_HEX_PATTERN = re.compile(r"[<>\\xX]")
# Windows-1252 punctuation that was read as Latin-1. U+0085 is left out, since it is also a line break.
_C1_CONTROL = "[\x80-\x84\x86-\x9f]"
# What str(text.encode()) gives in Python.
_BYTES_LITERAL_PATTERN = re.compile(r"""b(['"])((?:(?!\1)[ -\[\]-~]|\\[\\'nrt]|\\x[0-9a-f]{2})*+)\1""")

# For each encoding that UTF-8 is commonly misread in: the lead bytes of the two-byte sequences to look for. Outside
# Latin-1, most lead bytes decode to ordinary letters or punctuation, so only those of the encoding's own script count.
_MOJIBAKE_LEAD_BYTES = {
    "latin-1": bytes(range(0xC2, 0xE0)),
    "cp1252": bytes(range(0xC2, 0xE0)),
    "cp1250": b"\xc3\xc4\xc5",
    "cp1251": b"\xd0\xd1",
    "mac-roman": b"\xc2\xc3\xc4\xc5\xce\xcf\xd0\xd1\xd7\xd8\xd9",
}
_NON_ASCII_WORD_PATTERN = re.compile(r"[^\x00-\x7f]{3}")


def repair_text(text: str) -> str:
    """Return `text` without HTML markup, and with entities, Unicode escapes and mojibake decoded.

    A text with none of these is returned unchanged. Repairing a repaired text changes nothing, unless it had more than
    `_MAX_PASSES` layers of corruption.
    """
    if text.isascii() and not ("<" in text or "&" in text or "\\" in text or "_x" in text or text[:1] == "b"):
        return text
    for _ in range(_MAX_PASSES):
        repaired_text = _repair_one_layer(text)
        if repaired_text == text:
            break
        text = repaired_text
    return text


def _repair_one_layer(text: str) -> str:
    if text.startswith(("b'", 'b"')):
        text = _decode_bytes_literal(text)
    if "<" in text or "\\" in text or "_x" in text:
        text = _decode_escapes(text)
    if "&#" in text:
        text = _SURROGATE_ENTITIES_PATTERN.sub(_decode_surrogate_entities, text)
    if not text.isascii() and _compile_mojibake_pattern().search(text):
        text = _decode_mojibake(text)
    if "<" in text and _is_html(text):
        return _extract_html_text(text)
    if "&" in text and _ENTITY_PATTERN.search(text):
        from ftfy.fixes import unescape_html

        return unescape_html(text)
    return text


@cache
def _compile_mojibake_pattern() -> re.Pattern[str]:
    """Match one misread UTF-8 sequence. It is a prefilter for `_decode_mojibake`, which is far slower."""
    all_continuations = ""
    sequences = []
    for encoding, two_byte_leads in _MOJIBAKE_LEAD_BYTES.items():
        # Decoders turn an undefined byte into a C1 control character or U+FFFD.
        continuations = bytes(range(0x80, 0xC0)).decode(encoding, "ignore") + "\x80-\x9f\ufffd"
        all_continuations += continuations
        longer_leads = bytes(range(0xE0, 0xF1)).decode(encoding, "ignore")
        sequences.append(f"(?<=[{two_byte_leads.decode(encoding)}][{continuations}])")
        sequences.append(f"(?<=[{longer_leads}][{continuations}])[{continuations}]")
    # The match starts at a sequence's second character, which is rare in clean text, so the engine skips most of it.
    return re.compile(f"[{all_continuations}](?:(?<={_C1_CONTROL})|(?<=[^\\x00-\\x7f].)(?:{'|'.join(sequences)}))")


def _decode_mojibake(text: str) -> str:
    from ftfy import fix_encoding

    # ftfy's heuristic misses some whole texts, such as Russian read as Mac Roman. A clean text never decodes to a word.
    for encoding in _MOJIBAKE_LEAD_BYTES:
        with suppress(UnicodeError):
            decoded_text = text.encode(encoding).decode()
            if _NON_ASCII_WORD_PATTERN.search(decoded_text):
                return decoded_text
    return fix_encoding(text)


def _decode_bytes_literal(text: str) -> str:
    match = _BYTES_LITERAL_PATTERN.fullmatch(text)
    if match is None:
        return text
    return match[2].encode().decode("unicode_escape").encode("latin-1").decode(errors="replace")


def _decode_code_point(match: re.Match[str]) -> str:
    code_point = int(next(filter(None, match.groups())), 16)
    return chr(code_point) if code_point <= 0x10FFFF else match[0]


def _decode_byte_escapes(match: re.Match[str]) -> str:
    try:
        return bytes.fromhex(_NON_HEX_PATTERN.sub("", match[0])).decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return match[0]


def _join_surrogates(text: str) -> str:
    """Return `text` with each UTF-16 surrogate pair as one character, and U+FFFD for an unpaired surrogate."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _decode_surrogate_entities(match: re.Match[str]) -> str:
    code_units = [int(digits[1:], 16) if digits[0] in "xX" else int(digits) for digits in match.groups()]
    return _join_surrogates("".join(map(chr, code_units)))


def _decode_escapes(text: str) -> str:
    decoded_text = _R_MIXED_BYTES_PATTERN.sub(lambda match: match[0].replace("U+00", ""), text)
    decoded_text = _CODE_POINT_ESCAPE_PATTERN.sub(_decode_code_point, decoded_text)
    if _JSON_CODE_UNIT_ESCAPE_PATTERN.search(text):
        decoded_text = _JSON_ESCAPE_PATTERN.sub(lambda match: json.loads(f'"{match[0]}"'), decoded_text)
    decoded_text = _BYTE_ESCAPES_PATTERN.sub(_decode_byte_escapes, decoded_text)
    decoded_text = _LATIN_1_ESCAPE_PATTERN.sub(_decode_code_point, decoded_text)
    decoded_text = _LINE_BREAK_ESCAPES_PATTERN.sub("\n", decoded_text)
    return text if decoded_text == text else _join_surrogates(decoded_text)


def _is_html(text: str) -> bool:
    """Return whether `text` has real tags, unlike "<3", "x<y" or "</sarcasm>"."""
    if _STANDALONE_TAG_PATTERN.search(text):
        return True
    tags = set(_PAIRED_TAG_PATTERN.findall(text.lower()))
    return any(slash and ("", name) in tags for slash, name in tags)


def _extract_html_text(markup: str) -> str:
    """Return the visible text, with a line break between blocks. An image counts as its alt text, as emoji do."""
    from selectolax.lexbor import LexborHTMLParser

    document = LexborHTMLParser(_LITERAL_LESS_THAN_PATTERN.sub("&lt;", markup))
    document.strip_tags(["head", "script", "style"])
    for node in document.css(f"img,{_BLOCK_TAGS.removesuffix(',body,html')}"):
        if node.tag == "img":
            node.insert_after(node.attributes.get("alt") or "")
        else:
            node.insert_before("\n")
            node.insert_after("\n")
    return _LINE_BREAKS_PATTERN.sub("\n", document.text()).strip()
