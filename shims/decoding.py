"""Text from the bytes of a file, however an editor has saved it."""

import codecs

from numerics.errors import ShimsError


def decoded(data: bytes) -> str:
    """UTF-8 or UTF-16, with no byte order mark and with plain newlines."""
    # With no mark, UTF-16 shows in the zero half of an ASCII first character.
    unmarked = {0: "utf-16-be", 1: "utf-16-le"}.get(data.find(0, 0, 2), "utf-8-sig")
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else unmarked)
    except UnicodeDecodeError as error:
        raise ShimsError(f"not UTF-8 or UTF-16 text, at byte {error.start}. Save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
